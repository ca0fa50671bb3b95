"""Transposes and broadcasts that are put off until an operation needs them carried out.

Most never are. So a channels-first network stays channels-last from one convolution to the next.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from jaxdef.compiler import graph
from jaxdef.compiler.graph import Node, Shape


def _lengthy(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _matching_runs(old: Shape, new: Shape) -> Iterable[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements."""
    left, right = _lengthy(old)[::-1], _lengthy(new)[::-1]
    while left:
        a, b = [left.pop()], [right.pop()]
        while excess := math.prod(old[i] for i in a) - math.prod(new[i] for i in b):
            run, rest = (b, right) if excess > 0 else (a, left)
            run.append(rest.pop())
        yield a, b


class View(NamedTuple):
    node: Node
    shape: Shape
    stored: tuple[int, ...]
    """Our axes in the order in which the node holds them. It is repeated along the others."""

    @classmethod
    def of(cls, node: Node, order: Sequence[int] | None = None) -> Self:
        """`order` names the axis that each of the node's axes is."""
        order = range(len(node.shape)) if order is None else order
        shape = tuple(size for _, size in sorted(zip(order, node.shape, strict=True)))
        return cls(node, shape, tuple(axis for axis in order if shape[axis] != 1))

    def order(self) -> list[int]:
        """All axes, in an order that needs no transpose."""
        stored = iter(self.stored)
        return [next(stored) if axis in self.stored else axis for axis in range(len(self.shape))]

    def stride(self, axis: int) -> int:
        if axis not in self.stored:
            return 0
        return math.prod(self.shape[i] for i in self.stored[self.stored.index(axis) + 1 :])

    def arranged(self, order: Sequence[int] | None = None, shape: Shape | None = None) -> Node:
        """A node with these axes in this order. `shape` broadcasts it further."""
        order, shape = range(len(self.shape)) if order is None else order, shape or self.shape
        target = tuple(shape[axis] for axis in order)
        wanted = [axis for axis in order if axis in self.stored]
        if tuple(wanted) == self.stored and self.node.size == math.prod(target):
            return graph.reshape(self.node, target)
        node = graph.reshape(self.node, [self.shape[axis] for axis in self.stored])
        node = graph.transpose(node, map(self.stored.index, wanted))
        return graph.broadcast(node, target, map(order.index, wanted))

    def moved(self, places: Sequence[int], shape: Shape) -> "View":
        """Each axis goes to its place in a new shape."""
        return View(self.node, shape, tuple(int(places[axis]) for axis in self.stored))

    def reshaped(self, shape: Shape) -> "View":
        replaced: dict[int, list[int]] = {}
        for old, new in _matching_runs(self.shape, shape):
            if not set(old) & set(self.stored):
                continue
            first = self.stored.index(old[0]) if old[0] in self.stored else len(self.stored)
            if list(self.stored[first : first + len(old)]) != old:
                return View.of(graph.reshape(self.arranged(), shape))
            replaced[old[0]] = new
        return View(self.node, shape, tuple(x for a in self.stored for x in replaced.get(a, ())))


def leading(views: Sequence[View]) -> View:
    """The operand whose layout the others take: the fullest, and then one that has been chosen."""
    return max(
        views, key=lambda x: (len(x.stored), not x.node.fixed, x.stored != tuple(sorted(x.stored)))
    )
