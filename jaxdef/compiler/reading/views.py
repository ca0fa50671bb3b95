"""Defers transposes and broadcasts until an operation needs them carried out.

While reading, each array of the jaxpr is a `View`: a node, and a note of how its axes map to the
array's. Most operations work on the node in whatever order it has. So most transposes never happen,
and a channels-first network stays channels-last from one convolution to the next.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from jaxdef.compiler import graph
from jaxdef.compiler.graph import Node
from jaxdef.compiler.ops import Shape


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of axes that hold the same elements before and after a reshape.

    From (6, 4) to (2, 3, 4), the pairs are ([0], [0, 1]) and ([1], [2]). Axes of length 1 are
    skipped.
    """
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    while old_axes:
        old_run, new_run = [old_axes.pop(0)], [new_axes.pop(0)]
        while True:
            old_size = math.prod(old[axis] for axis in old_run)
            new_size = math.prod(new[axis] for axis in new_run)
            if old_size == new_size:
                break
            if old_size < new_size:
                old_run.append(old_axes.pop(0))
            else:
                new_run.append(new_axes.pop(0))
        yield old_run, new_run


class View(NamedTuple):
    """An array of the jaxpr, as a node that may still have to be transposed and broadcast.

    An NCHW array that is held by an NHWC node has `stored == (0, 2, 3, 1)`. A bias that was
    broadcast to that shape has `stored == (1,)`.
    """

    node: Node
    shape: Shape
    """The array's shape, as the jaxpr has it."""
    stored: tuple[int, ...]
    """The array's axes in the order in which the node holds them. It repeats along all others."""

    @classmethod
    def of(cls, node: Node, order: Sequence[int] | None = None) -> Self:
        """The view in which the node's axis `i` is the array's axis `order[i]`."""
        order = range(len(node.shape)) if order is None else order
        shape = tuple(size for _, size in sorted(zip(order, node.shape, strict=True)))
        return cls(node, shape, tuple(axis for axis in order if shape[axis] != 1))

    def order(self) -> list[int]:
        """All of the array's axes, in an order for which `as_node` needs no transpose."""
        stored = iter(self.stored)
        return [next(stored) if axis in self.stored else axis for axis in range(len(self.shape))]

    def stride(self, axis: int) -> int:
        """The distance in the node's memory between neighbours along one of the array's axes."""
        if axis not in self.stored:
            return 0
        return math.prod(self.shape[i] for i in self.stored[self.stored.index(axis) + 1 :])

    def as_node(self, order: Sequence[int] | None = None, shape: Shape | None = None) -> Node:
        """Carry out what was deferred, giving a node with the array's axes in `order`.

        With a `shape`, the array is first broadcast to it.
        """
        order = range(len(self.shape)) if order is None else order
        shape = shape or self.shape
        target = tuple(shape[axis] for axis in order)
        wanted = [axis for axis in order if axis in self.stored]
        if tuple(wanted) == self.stored and self.node.size == math.prod(target):
            return graph.reshape(self.node, target)
        node = graph.reshape(self.node, [self.shape[axis] for axis in self.stored])
        node = graph.transpose(node, map(self.stored.index, wanted))
        return graph.broadcast(node, target, map(order.index, wanted))

    def with_axes_moved(self, destinations: Sequence[int], shape: Shape) -> "View":
        """A deferred transpose or broadcast: axis `i` becomes axis `destinations[i]` of `shape`."""
        return View(self.node, shape, tuple(int(destinations[axis]) for axis in self.stored))

    def reshaped(self, shape: Shape) -> "View":
        """A reshape. It is deferred too, unless it merges axes that are not stored side by side."""
        new_axes: dict[int, list[int]] = {}
        for old, new in _matching_runs(self.shape, shape):
            if set(old).isdisjoint(self.stored):
                continue
            first = self.stored.index(old[0]) if old[0] in self.stored else len(self.stored)
            if list(self.stored[first : first + len(old)]) != old:
                return View.of(graph.reshape(self.as_node(), shape))
            new_axes[old[0]] = new
        stored = tuple(axis for old_axis in self.stored for axis in new_axes.get(old_axis, ()))
        return View(self.node, shape, stored)


def dominant_layout(operands: Sequence[View]) -> View:
    """The operand whose layout the others should take.

    That is the one with the most stored axes. Ties go to one that is not fixed, since a fixed one
    is transposed only once, and then to one whose order a layer has already changed.
    """

    def priority(x: View) -> tuple[int, bool, bool]:
        return len(x.stored), not x.node.fixed, x.stored != tuple(sorted(x.stored))

    return max(operands, key=priority)
