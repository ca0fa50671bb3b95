"""A kernel's epilogue: the elementwise operations that follow its layer.

An `Epilogue` is a short straight-line program. It is compiled to a function that the kernel calls
on each tile of its result, while the tile is still in the cache. Where a tile holds all of each
pixel's channels, the program may also reduce over them, as LayerNorm and softmax do.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxdef.compiler.kernels.functions import BOOLEAN_OPERATIONS, OPERATIONS, ROUGH_OPERATIONS
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, INT, POINTER, Code, Pointer, Value
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Header, access_of, load_record

# The reductions over a pixel's channels, each with its operation and its starting value.
REDUCTIONS = {"reduce_sum": ("add", 0.0), "reduce_max": ("max", -math.inf)}
# The most rows in a tile whose epilogue has reductions.
MOST_REDUCED_ROWS = 16


class Operand(NamedTuple):
    """An array that the epilogue reads. Unless `per_pixel`, it is one vector for all pixels."""

    boolean: bool
    per_pixel: bool
    rounded: bool = False
    """Whether it is stored in bfloat16."""
    per_channel: bool = True
    """If false, it has one number for all of a pixel's channels."""
    indexed: bool = False
    """Whether pixels share its rows. The next operand is then a table of each pixel's row."""

    @property
    def element(self) -> str:
        """Its type in memory."""
        return "i8" if self.boolean else BFLOAT if self.rounded else FLOAT


class Number(NamedTuple):
    """A step that gives a constant."""

    hexadecimal: str
    """From `float.hex`. As text, NaN equals itself and 0 differs from −0."""
    boolean: bool


class Apply(NamedTuple):
    """A step that applies one of `OPERATIONS` or `REDUCTIONS` to earlier values."""

    name: str
    inputs: tuple[int, ...]


class Epilogue(NamedTuple):
    """A straight-line program. The default one writes the layer's result unchanged.

    Its values are numbered: 0 is the layer's result, the operands follow, and then each step's
    result.
    """

    operands: tuple[Operand, ...] = ()
    steps: tuple[Number | Apply, ...] = ()
    outputs: tuple[int, ...] = (0,)
    rounded: tuple[int, ...] = ()
    """The positions among `outputs` of those that are stored in bfloat16."""
    statistics: tuple[int, ...] = ()
    """The positions among `outputs` of those that have one number for each pixel."""
    rough: bool = False
    """Whether it may use `ROUGH_OPERATIONS`."""
    summed: bool = False
    """If true it only adds each output's sum over the pixels to a row of the tile."""
    whole_vectors: bool = False
    """Whether the channels fill their vectors, so that it needs no code for a remainder."""

    def element(self, position: int) -> str:
        """The type in memory of one of the outputs, unless that is a boolean."""
        return BFLOAT if position in self.rounded else FLOAT

    def numbered_steps(self) -> dict[int, Number | Apply]:
        return dict(enumerate(self.steps, 1 + len(self.operands)))

    def reductions(self) -> dict[int, Apply]:
        steps = self.numbered_steps().items()
        return {i: x for i, x in steps if isinstance(x, Apply) and x.name in REDUCTIONS}

    def is_boolean(self, step: int) -> bool:
        found = self.numbered_steps().get(step)
        return isinstance(found, Apply) and found.name in BOOLEAN_OPERATIONS

    def needed_for(self, targets: Iterable[int], known: Iterable[int]) -> list[int]:
        """In order, the values to compute for `targets`, beyond those that are `known`."""
        needed, known = set(targets), set(known)
        for number, step in reversed(self.numbered_steps().items()):
            if number in needed and number not in known and isinstance(step, Apply):
                needed.update(step.inputs)
        return sorted(needed - known)


class _Place(NamedTuple):
    """A vector of channels in one row of the tile."""

    row: Value
    pixel: Value
    column: Value
    mask: Value | None


class _Emitter:
    """The function that `Driver.run_epilogue` calls, and the parts of its loops."""

    def __init__(self, width: int, epilogue: Epilogue, prefetch_distance: int) -> None:
        self.code = Code(width, POINTER, POINTER, INT, POINTER, INT, INT, INT)
        self.epilogue = epilogue
        addresses, tile, self.stride, pixels, self.rows, first, self.columns = self.code.arguments
        buffers, self.tile, self._pixels = addresses.at(POINTER), tile.at(FLOAT), pixels.at("i32")
        header, count = load_record(Header, buffers[0].at("i32")), len(epilogue.operands)
        operands = buffers + header.sources + FIRST_INPUT
        self._first, self._channels = first, header.channels
        self._operands = [operands[i] for i in range(count)]
        self._accesses = [access_of(buffers, header.sources + i) for i in range(count)]
        written = 0 if epilogue.summed else len(epilogue.outputs)
        self._outputs = [operands[count + i] for i in range(written)]
        self._ahead = None
        if prefetch_distance:  # At least a tile ahead, since a tile is not walked in order.
            self._ahead = (self.rows * header.channels).intrinsic("smax", prefetch_distance)
        is_rough = epilogue.rough and self.code.has_bfloat16_instructions
        self.operations = ROUGH_OPERATIONS if is_rough else OPERATIONS

    def each_row(self) -> Iterator[tuple[Value, Value]]:
        """Emit a loop that yields each row and its pixel. It skips rows whose pixel is −1."""
        with self.code.loop(0, self.rows) as row:
            pixel = self._pixels[row]
            with self.code.when(pixel >= 0):
                yield row, pixel

    def in_tile(self, place: _Place) -> Pointer:
        return self.tile + place.row * self.stride + place.column

    def _first_only(self) -> Value:
        return self.code.prefix_mask(self.code.constant(1))

    def _load(self, index: int, place: _Place) -> Value:
        operand, (stride, offset) = self.epilogue.operands[index], self._accesses[index]
        row = self._operands[index + 1].at("i32")[place.pixel] if operand.indexed else place.pixel
        start = self._operands[index].at(operand.element) + offset
        start = start + row * stride if operand.per_pixel else start
        if operand.per_channel:
            start += self._first + place.column
            if self._ahead and operand.per_pixel and not operand.indexed:
                (start + self._ahead).prefetch()
            vector = start.load(place.mask)
        else:
            vector = start.load(self._first_only())
            vector = vector.shuffled(vector, [0] * self.code.width)
        return vector.compare("ne", "", 0) if operand.boolean else vector

    def evaluate(
        self, targets: Iterable[int], known: dict[int, Value], place: _Place
    ) -> dict[int, Value]:
        """The `known` values, with `targets` and all that they need."""
        values, steps = dict(known), self.epilogue.numbered_steps()
        for number in self.epilogue.needed_for(targets, known):
            match steps.get(number):
                case Number(hexadecimal, boolean):
                    kind = self.code.vector("i1" if boolean else FLOAT)
                    values[number] = self.code.constant(float.fromhex(hexadecimal), kind)
                case Apply(name, inputs):
                    values[number] = self.operations[name](*(values[x] for x in inputs))
                case _ if number == 0:
                    values[number] = self.in_tile(place).load()
                case _:
                    values[number] = self._load(number - 1, place)
        return values

    def store(self, position: int, value: Value, place: _Place) -> None:
        """Write one of the outputs. Booleans are stored as bytes."""
        is_float = value.kind == self.code.vector()
        start = self._outputs[position].at(self.epilogue.element(position) if is_float else "i8")
        value = value if is_float else value.cast("zext", "i8")
        if position in self.epilogue.statistics:
            (start + place.pixel).store(value, self._first_only())
            return
        start += place.pixel * self._channels + self._first + place.column
        if self._ahead:
            (start + self._ahead).prefetch()
        start.store(value, place.mask)


def _by_columns(emitter: _Emitter) -> None:
    """Walk down each vector of channels, so that per-channel operands are loaded only once."""
    code, epilogue, zero = emitter.code, emitter.epilogue, emitter.code.constant(0)
    used = epilogue.needed_for(epilogue.outputs, ())
    vectors = [i for i, x in enumerate(epilogue.operands, 1) if i in used and not x.per_pixel]
    for column, mask in code.vectors(emitter.columns, whole=epilogue.whole_vectors):
        shared = emitter.evaluate(vectors, {}, _Place(zero, zero, column, mask))
        summed = epilogue.outputs if epilogue.summed else ()
        totals = [code.variable(code.constant(0, code.vector())) for _ in summed]
        for row, pixel in emitter.each_row():
            place = _Place(row, pixel, column, mask)
            values = emitter.evaluate(epilogue.outputs, shared, place)
            for position, number in enumerate(epilogue.outputs):
                if epilogue.summed:
                    totals[position][0] += values[number]
                else:
                    emitter.store(position, values[number], place)
        for position, total in enumerate(totals):
            sums = emitter.tile + emitter.stride * position + column
            sums.store(sums.load(mask) + total[0], mask)


def _sweeps(epilogue: Epilogue) -> tuple[list[int], set[int]]:
    """For each value, how many sweeps over the channels precede it; and the per-pixel values."""
    sweeps = [0] * (1 + len(epilogue.operands))
    statistics = {i for i, x in enumerate(epilogue.operands, 1) if not x.per_channel}
    for number, step in epilogue.numbered_steps().items():
        name, inputs = step if isinstance(step, Apply) else ("", ())
        sweeps.append(max((sweeps[x] for x in inputs), default=0) + (name in REDUCTIONS))
        if name in REDUCTIONS or statistics.issuperset(inputs):
            statistics.add(number)
    return sweeps, statistics


def _value_to_hold(epilogue: Epilogue, held: int, sweep: int) -> int:
    """The value that the tile should hold after a sweep, given the one that it holds before.

    If the later sweeps need only one of this sweep's values, such as a softmax's exponentials, that
    replaces the tile's. A kernel with no layer has no tile.
    """
    (sweeps, statistics), reductions = _sweeps(epilogue), epilogue.reductions()
    if 0 not in epilogue.needed_for(epilogue.outputs, ()):
        return held
    inputs = {i: x.inputs[0] for i, x in reductions.items()}
    now = [x for i, x in inputs.items() if sweeps[i] == sweep + 1]
    later = [*(x for i, x in inputs.items() if sweeps[i] > sweep + 1), *epilogue.outputs]
    steps = epilogue.numbered_steps()
    at_hand = {held, *(x for x in epilogue.needed_for(now, {held, *reductions}) if x in steps)}
    at_hand -= statistics
    for number in epilogue.needed_for(later, {*at_hand, *reductions}):
        later += step.inputs if isinstance(step := steps.get(number), Apply) else ()
    match [*at_hand.intersection(later)]:
        case [number] if not epilogue.is_boolean(number):
            return number
    return held


def _by_rows(emitter: _Emitter) -> None:
    """Sweep along the rows once for each level of reductions, and once more to write the outputs.

    A sweep covers all rows before the next begins, so that none waits for a reduction's result. It
    computes again what it needs of the earlier sweeps' values, unless the tile holds that.
    """
    code, epilogue, reductions = emitter.code, emitter.epilogue, emitter.epilogue.reductions()
    sweeps, statistics = _sweeps(epilogue)
    results = {number: code.array(code.vector(), MOST_REDUCED_ROWS) for number in reductions}
    combine = {i: emitter.operations[REDUCTIONS[x.name][0]] for i, x in reductions.items()}
    to_hold = 0
    for sweep in range(max(sweeps) + 1):
        current = {i: x for i, x in reductions.items() if sweeps[i] == sweep + 1}
        written = {} if current else dict(enumerate(epilogue.outputs))
        targets = [*(x.inputs[0] for x in current.values()), *written.values()]
        held, to_hold = to_hold, _value_to_hold(epilogue, to_hold, sweep) if current else to_hold
        for row, pixel in emitter.each_row():
            start = _Place(row, pixel, code.constant(0), None)
            known = {i: results[i][row] for i in reductions if sweeps[i] <= sweep}
            per_pixel = statistics.intersection(epilogue.needed_for(targets, {*known, held}))
            known = emitter.evaluate(per_pixel, known, start)
            empty = {
                i: code.constant(REDUCTIONS[x.name][1], code.vector()) for i, x in current.items()
            }
            totals = {i: code.variable(x) for i, x in empty.items()}
            for column, mask in code.vectors(emitter.columns, whole=epilogue.whole_vectors):
                place = _Place(row, pixel, column, mask)
                in_tile = emitter.in_tile(place)
                values = emitter.evaluate(targets, known | {held: in_tile.load()}, place)
                if to_hold != held:
                    in_tile.store(values[to_hold])
                for i, (_, (source,)) in current.items():
                    term = mask.where(values[source], empty[i]) if mask else values[source]
                    totals[i][0] = combine[i](totals[i][0], term)
                for position, number in written.items():
                    if position not in epilogue.statistics:
                        emitter.store(position, values[number], place)
            for i in current:
                results[i][row] = totals[i][0].combined(combine[i])
            for position in epilogue.statistics if written else ():
                emitter.store(position, known[written[position]], start)


@functools.cache
def generate_epilogue(
    width: int, epilogue: Epilogue, prefetch_distance: int = 0, brief: bool = False
) -> Function:
    """Generate the function that `Driver.run_epilogue` calls.

    With a `prefetch_distance`, each load and store prefetches at least that many elements ahead.
    The rows are then walked in the order of memory. A `brief` one is left unoptimised.
    """
    emitter = _Emitter(width, epilogue, 0 if brief else prefetch_distance)
    streams = prefetch_distance > 0 and not epilogue.summed
    (_by_rows if streams or epilogue.reductions() else _by_columns)(emitter)
    return emitter.code.finish(optimised=not brief)
