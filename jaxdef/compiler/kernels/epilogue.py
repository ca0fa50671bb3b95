"""A kernel's epilogue: the elementwise operations that follow its layer.

An `Epilogue` is a short straight-line program. It is compiled to a function that the kernel calls
on each tile of its result, while the tile is still in the cache.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, INT, POINTER, Code, Pointer, Value
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Header, access_of, load_record


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = x.coerce(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _clamp(low: Any, x: Value, high: Any) -> Value:
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def _exp(x: Value) -> Value:
    """exp(x) = 2ⁿ · exp(r), where r = x − n·ln 2 is small enough for a short Taylor series."""
    x = _clamp(-104.0, x, 89.0)
    power = (x * math.log2(math.e)).intrinsic("rint")
    # Subtract n·ln 2 in two parts. The first, n·355/512, is exact in float32.
    rest = power.fma(355 / 512 - math.log(2), power.fma(-355 / 512, x))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # Adding 1.5·2²³ leaves n in the low bits. Then 2ⁿ is built from exponent bits as two factors,
    # since one float could not hold it where the result underflows or overflows.
    whole = (power + 1.5 * 2**23).cast("bitcast", "i32") - 0x4B400000
    half = whole.apply("ashr", "", 1)
    for part in (half, whole - half):
        result = result * (part + 127).apply("shl", "", 23).cast("bitcast", FLOAT)
    return result


def _tanh(x: Value) -> Value:
    """From `_exp`, but from its Taylor series near zero, where that formula would cancel."""
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (x.intrinsic("fabs") < 0.25).where(series, 1 - 2 / (_exp(x + x) + 1))


def _erfc_of_abs(x: Value) -> Value:
    """erfc(|x|), by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = 1 / x.intrinsic("fabs").fma(0.3275911, 1)
    terms = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
    return t * _polynomial(t, terms) * _exp(-(x * x))


def _erfc(x: Value) -> Value:
    tail = _erfc_of_abs(x)
    return (x < 0).where(2 - tail, tail)


def _extreme(name: str, beats: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """The maximum or the minimum, which like XLA's gives NaN if either input is NaN."""

    def choose(a: Value, b: Value) -> Value:
        a, b = (b, a) if a.is_constant else (a, b)
        # With a constant, as in ReLU, a compare and select is one instruction, and keeps a NaN.
        return beats(b, a).where(b, a) if b.is_constant else a.intrinsic(name, b)

    return choose


# What an epilogue can compute, by the name of the graph's `Elementwise` operation.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "neg": Value.__neg__,
    "max": _extreme("maximum", Value.__gt__),
    "min": _extreme("minimum", Value.__lt__),
    "clamp": _clamp,
    "abs": lambda x: x.intrinsic("fabs"),
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "exp": _exp,
    "logistic": lambda x: 1 / (_exp(-x) + 1),
    "tanh": _tanh,
    "erf": lambda x: (1 - _erfc_of_abs(x)).intrinsic("copysign", x),
    "erfc": _erfc,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "lt": Value.__lt__,
    "le": lambda a, b: b >= a,
    "eq": Value.equals,
    "and": lambda a, b: a.apply("and", "", b),
    "or": lambda a, b: a.apply("or", "", b),
    "not": lambda a: a.apply("xor", "", 1),
    "select_n": lambda which, if_false, if_true: which.where(if_true, if_false),
    "bool_to_float": lambda x: x.where(x.code.constant(1, x.code.vector()), 0),
}


class Operand(NamedTuple):
    """An array that the epilogue reads. Unless `per_pixel`, it is one vector for all pixels."""

    boolean: bool
    per_pixel: bool
    rounded: bool = False
    """Whether it is stored in bfloat16."""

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
    """A step that applies one of `OPERATIONS` to earlier values."""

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

    def element(self, position: int) -> str:
        """The type in memory of one of the outputs, unless that is a boolean."""
        return BFLOAT if position in self.rounded else FLOAT


def _evaluate(code: Code, epilogue: Epilogue, values: list[Value]) -> list[Value]:
    """Emit the steps on one vector. `values` holds the layer's result and the operands."""
    for step in epilogue.steps:
        match step:
            case Number(hexadecimal, boolean):
                kind = code.vector("i1" if boolean else FLOAT)
                values.append(code.constant(float.fromhex(hexadecimal), kind))
            case Apply(name, inputs):
                values.append(OPERATIONS[name](*(values[number] for number in inputs)))
    return [values[number] for number in epilogue.outputs]


class EpilogueReader:
    """Emits the code that loads an epilogue's operands and evaluates it.

    Columns are counted from the channel `first`. With a `prefetch_distance`, each load also
    prefetches that many elements further on.
    """

    def __init__(
        self, buffers: Pointer, epilogue: Epilogue, first: Any, prefetch_distance: int = 0
    ) -> None:
        sources = load_record(Header, buffers[0].at("i32")).sources
        self._epilogue = epilogue
        self._prefetch_distance = prefetch_distance
        self._accesses = [access_of(buffers, sources + i) for i in range(len(epilogue.operands))]
        self._starts = []
        for i, operand in enumerate(epilogue.operands):
            start = buffers[sources + FIRST_INPUT + i].at(operand.element)
            self._starts.append(start + self._accesses[i].offset + first)

    def at_column(self, column: Value, mask: Value | None) -> Callable[[Value, Value], list[Value]]:
        """For one vector of channels, a function from (pixel, layer's result) to the outputs.

        Per-channel operands are loaded here, once for all pixels.
        """
        kinds = self._epilogue.operands

        def load(number: int, place: Value) -> Value:
            if self._prefetch_distance and kinds[number].per_pixel:
                (self._starts[number] + place + self._prefetch_distance).prefetch()
            vector = (self._starts[number] + place).load(mask)
            return vector.compare("ne", "", 0) if kinds[number].boolean else vector

        shared = {i: load(i, column) for i, kind in enumerate(kinds) if not kind.per_pixel}

        def evaluate(pixel: Value, result: Value) -> list[Value]:
            values = [
                shared.get(i) or load(i, pixel * access.stride + column)
                for i, access in enumerate(self._accesses)
            ]
            return _evaluate(column.code, self._epilogue, [result, *values])

        return evaluate


@functools.cache
def compile_epilogue(width: int, epilogue: Epilogue, prefetch_distance: int = 0) -> int:
    """Compile the function that `Driver.run_epilogue` calls. It skips rows whose pixel is −1."""
    code = Code(width, POINTER, POINTER, INT, POINTER, INT, INT, INT)
    buffers, tile, stride, pixels, rows, first, columns = code.arguments
    header = load_record(Header, buffers.at(POINTER)[0].at("i32"))
    operands = EpilogueReader(buffers.at(POINTER), epilogue, first, prefetch_distance)
    after_operands = buffers.at(POINTER) + header.sources + (FIRST_INPUT + len(epilogue.operands))
    outputs = [after_operands[i] for i in range(len(epilogue.outputs))]
    for column, mask in code.vectors(columns):
        evaluate = operands.at_column(column, mask)
        with code.loop(0, rows) as row:
            pixel = pixels.at("i32")[row]
            with code.when(pixel >= 0):
                values = evaluate(pixel, (tile.at(FLOAT) + row * stride + column).load())
                place = pixel * header.channels + first + column
                for i, (output, value) in enumerate(zip(outputs, values, strict=True)):
                    if value.kind == code.vector():
                        (output.at(epilogue.element(i)) + place).store(value, mask)
                    else:  # Booleans are stored as bytes.
                        (output.at("i8") + place).store(value.cast("zext", "i8"), mask)
    return code.compile()
