"""Copies a computed matrix into the order in which the inner loop of `tiles` reads it.

Weights are packed ahead of time. The operands of attention change at each call, so their kernel
packs them itself, into scratch memory. A *word* is one float, or with `pairs` two bfloat16s that
are neighbours along the depth. An odd depth ends in a zero.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, Pointer, Value

# The axis along which a matrix's elements are adjacent in memory.
Order = Literal["lines", "depth", "neither"]


class Matrix(NamedTuple):
    """The rows of a left operand or the columns of a right one, which are both called its lines."""

    start: Pointer
    lines: Value
    line_stride: Value
    depth: Value
    depth_stride: Value


def words_in(depth: Value, pairs: bool) -> Value:
    return (depth + 1) / 2 if pairs else depth


def _halves(source: Pointer, count: Value) -> Value:
    """A vector of the first `count` elements in bfloat16, and then zeros."""
    vector = source.load_as_stored(count.code.prefix_mask(count))
    return vector if source.element == BFLOAT else vector.rounded()


def _words_of_line(line: Pointer, first: Value, depth: Value, pairs: bool) -> Value:
    """A vector of words, from the word `first` on, of a line whose elements are adjacent."""
    code = depth.code
    if not pairs:
        return (line + first).load(code.prefix_mask(depth - first))
    low, high = (_halves(line + x, depth - x) for x in (first * 2, first * 2 + code.width))
    halves = low.shuffled(high, range(2 * code.width))
    return code.emit(code.vector(), f"bitcast {halves} to {code.vector()}")


def _transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Transpose a square, by interleaving its two halves log₂(width) times."""
    width = len(vectors)
    half = width // 2
    zipped = [place for i in range(width) for place in (i, width + i)]
    for _ in range(half.bit_length()):
        vectors = [
            upper.shuffled(lower, places)
            for upper, lower in zip(vectors[:half], vectors[half:], strict=True)
            for places in (zipped[:width], zipped[width:])
        ]
    return vectors


def _pack_adjacent_lines(matrix: Matrix, target: Pointer, stride: Value | int, pairs: bool) -> None:
    code = matrix.depth.code
    with (
        code.loop(0, words_in(matrix.depth, pairs)) as word,
        code.loop(0, matrix.lines, code.width) as line,
    ):
        source, count = matrix.start + line, matrix.lines - line
        if pairs:
            even = source + word * 2 * matrix.depth_stride
            odd_count = (word * 2 + 1 < matrix.depth).where(count, 0)
            halves = _halves(even, count), _halves(even + matrix.depth_stride, odd_count)
            low, high = (x.cast("zext", "i32") for x in halves)
            vector = low.apply("or", "", high.apply("shl", "", 16)).cast("bitcast", FLOAT)
        else:
            vector = (source + word * matrix.depth_stride).load(code.prefix_mask(count))
        (target + word * stride + line).store(vector)


def _pack_adjacent_depth(matrix: Matrix, target: Pointer, stride: Value | int, pairs: bool) -> None:
    code = matrix.depth.code
    with (
        code.loop(0, matrix.lines, code.width) as first,
        code.loop(0, words_in(matrix.depth, pairs), code.width) as word,
    ):
        # A last, partial square repeats its final line, so that it reads nothing out of bounds.
        numbers = ((matrix.lines - 1).intrinsic("smin", first + i) for i in range(code.width))
        lines = (matrix.start + x * matrix.line_stride for x in numbers)
        square = [_words_of_line(x, word, matrix.depth, pairs) for x in lines]
        for i, vector in enumerate(_transposed(square)):
            (target + (word + i) * stride + first).store(vector)


def pack_across(
    matrix: Matrix, order: Order, target: Pointer, stride: Value | int, pairs: bool
) -> None:
    """Write word `k` of line `i` to `target[k * stride + i]`.

    The target needs room for both counts rounded up to whole vectors. Only float32 is supported
    where neither axis is adjacent.
    """
    code = matrix.depth.code
    if order == "lines":
        _pack_adjacent_lines(matrix, target, stride, pairs)
    elif order == "depth":
        _pack_adjacent_depth(matrix, target, stride, pairs)
    else:
        with code.loop(0, matrix.lines) as line, code.loop(0, matrix.depth) as k:
            target[k * stride + line] = matrix.start[
                k * matrix.depth_stride + line * matrix.line_stride
            ]


def pack_along(lines: Sequence[Pointer], depth: Value, targets: Sequence[Pointer]) -> None:
    """Copy lines whose elements are adjacent to `targets`, as whole vectors of pairs."""
    code = depth.code
    with code.loop(0, words_in(depth, pairs=True), code.width) as word:
        for line, target in zip(lines, targets, strict=True):
            (target + word).store(_words_of_line(line, word, depth, pairs=True))
