"""The elementwise work after a layer, done on each tile while it is still in the cache."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxdef.compiler.kernels.code import FLOAT, INT, POINTER, Code, Pointer, Value
from jaxdef.compiler.kernels.runtime import Header, access_of, read


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    total = x.same(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.times_plus(x, coefficient)
    return total


def _clamp(low: Any, x: Value, high: Any) -> Value:
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def _exp(x: Value) -> Value:
    x = _clamp(-104.0, x, 89.0)
    power = (x * math.log2(math.e)).intrinsic("rint")
    # The logarithm of two in two parts, the first of which multiplies without rounding.
    rest = power.times_plus(355 / 512 - math.log(2), power.times_plus(-355 / 512, x))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # Adding 1.5·2²³ leaves the integer in the low bits. Two factors reach both zero and infinity.
    whole = (power + 1.5 * 2**23).cast("bitcast", "i32") - 0x4B400000
    half = whole.apply("ashr", "", 1)
    for part in (half, whole - half):
        result = result * (part + 127).apply("shl", "", 23).cast("bitcast", FLOAT)
    return result


def _tanh(x: Value) -> Value:
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (x.intrinsic("fabs") < 0.25).where(series, 1 - 2 / (_exp(x + x) + 1))


def _erfc_of_size(x: Value) -> Value:
    """Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    t = 1 / x.intrinsic("fabs").times_plus(0.3275911, 1)
    terms = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
    return t * _polynomial(t, terms) * _exp(-(x * x))


def _erfc(x: Value) -> Value:
    tail = _erfc_of_size(x)
    return (x < 0).where(2 - tail, tail)


def _extreme(name: str, beats: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def choose(a: Value, b: Value) -> Value:
        a, b = (b, a) if a.is_constant else (a, b)
        # Against a constant one instruction is enough, and still passes a NaN on.
        return beats(b, a).where(b, a) if b.is_constant else a.intrinsic(name, b)

    return choose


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
    "erf": lambda x: (1 - _erfc_of_size(x)).intrinsic("copysign", x),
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
    boolean: bool
    per_pixel: bool


class Epilogue(NamedTuple):
    """Values are numbered: the layer's result, the operands, and then the steps' results."""

    operands: tuple[Operand, ...] = ()
    steps: tuple[tuple[Any, ...], ...] = ()
    """An operation and its inputs' numbers; or `constant`, its hex and whether it is boolean."""
    outputs: tuple[int, ...] = (0,)


def _evaluate(code: Code, epilogue: Epilogue, values: list[Value]) -> list[Value]:
    for name, *inputs in epilogue.steps:
        if name == "constant":
            values.append(
                code.constant(float.fromhex(inputs[0]), code.vector("i1" if inputs[1] else FLOAT))
            )
        else:
            values.append(OPERATIONS[name](*(values[number] for number in inputs)))
    return [values[number] for number in epilogue.outputs]


class Operands:
    """An epilogue's operands in a kernel's buffers, from the channel `first` on.

    Memory that lies `ahead` elements beyond each read is fetched.
    """

    def __init__(self, buffers: Pointer, epilogue: Epilogue, first: Any, ahead: int = 0) -> None:
        sources, self._epilogue = read(Header, buffers[0].at("i32")).sources, epilogue
        self._ahead = ahead
        self._accesses = [access_of(buffers, sources + i) for i in range(len(epilogue.operands))]
        self._starts = [
            buffers[sources + 2 + i].at("i8" if operand.boolean else FLOAT) + access.offset + first
            for i, (operand, access) in enumerate(
                zip(epilogue.operands, self._accesses, strict=True)
            )
        ]

    def at_column(self, column: Value, mask: Value | None) -> Callable[[Value, Value], list[Value]]:
        """A function from a pixel and the layer's result there to the outputs."""
        kinds = self._epilogue.operands

        def load(number: int, place: Value) -> Value:
            if self._ahead and kinds[number].per_pixel:
                (self._starts[number] + place + self._ahead).prefetch()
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
def compile_epilogue(width: int, epilogue: Epilogue, ahead: int = 0) -> int:
    """A function of the arguments of `Driver.finish`. Rows whose pixel is −1 are padding."""
    code = Code(width, POINTER, POINTER, INT, POINTER, INT, INT, INT)
    buffers, tile, stride, pixels, rows, first, columns = code.arguments
    header = read(Header, buffers.at(POINTER)[0].at("i32"))
    operands = Operands(buffers.at(POINTER), epilogue, first, ahead)
    own = buffers.at(POINTER) + header.sources + (2 + len(epilogue.operands))
    outputs = [own[i] for i in range(len(epilogue.outputs))]
    for column, mask in code.vectors(columns):
        evaluate = operands.at_column(column, mask)
        with code.loop(0, rows) as row, code.when((pixel := pixels.at("i32")[row]) >= 0):
            values = evaluate(pixel, (tile.at(FLOAT) + row * stride + column).load())
            place = pixel * header.channels + first + column
            for output, value in zip(outputs, values, strict=True):
                if value.kind == code.vector():
                    (output.at(FLOAT) + place).store(value, mask)
                else:
                    (output.at("i8") + place).store(value.cast("zext", "i8"), mask)
    return code.compile()
