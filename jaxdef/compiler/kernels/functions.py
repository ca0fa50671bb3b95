"""The elementwise functions that kernels can compute, each on one vector of floats."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jaxdef.compiler.kernels.llvm_builder import FLOAT, Value


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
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
    result = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # Adding 1.5·2²³ leaves n in the low bits. Then 2ⁿ is built from exponent bits as two factors,
    # since one float could not hold it where the result underflows or overflows.
    whole = (power + 1.5 * 2**23).cast("bitcast", "i32") - 0x4B400000
    half = whole.apply("ashr", "", 1)
    for part in (half, whole - half):
        result = result * (part + 127).apply("shl", "", 23).cast("bitcast", FLOAT)
    return result


def _tanh(x: Value) -> Value:
    """From `_exp`, but from its Taylor series near zero, where that formula would cancel."""
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (x.intrinsic("fabs") < 0.25).where(series, 1 - 2 / (_exp(x + x) + 1))


def _erfc_of_abs(x: Value) -> Value:
    """erfc(|x|), by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = 1 / x.intrinsic("fabs").fma(0.3275911, 1)
    terms = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
    return t * polynomial(t, terms) * _exp(-(x * x))


def _erf(erfc_of_abs: Callable[[Value], Value], x: Value) -> Value:
    return (1 - erfc_of_abs(x)).intrinsic("copysign", x)


def _erfc(erfc_of_abs: Callable[[Value], Value], x: Value) -> Value:
    tail = erfc_of_abs(x)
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
    "one_minus_square": lambda x: (1 - x) * (x + 1),
    "cube": lambda x: x * x * x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "exp": _exp,
    "logistic": lambda x: 1 / (_exp(-x) + 1),
    "tanh": _tanh,
    "erf": partial(_erf, _erfc_of_abs),
    "erfc": partial(_erfc, _erfc_of_abs),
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
BOOLEAN_OPERATIONS = "gt", "ge", "lt", "le", "eq", "and", "or", "not"


def _avx512(name: str, x: Value, *others: Value, rounds: bool = True) -> Value:
    """Emit one of AVX-512's own instructions, with no mask and with the usual rounding."""
    code = x.code
    mask, rounding = code.constant(-1, "i16"), [code.constant(4, "i32")] if rounds else []
    return code.call(f"llvm.x86.avx512.{name}.ps.512", x.kind, x, *others, x, mask, *rounding)


def _rough_reciprocal(x: Value) -> Value:
    return _avx512("rcp14", x, rounds=False)


def _rough_maximum(a: Value, b: Value) -> Value:
    """As the exact maximum, in three instructions where LLVM's own takes six."""
    if a.is_constant or b.is_constant:
        return OPERATIONS["max"](a, b)
    return a.compare("", "uno", a).where(a, (a > b).where(a, b))


def _rough_power_of_two(x: Value) -> Value:
    """A cubic in the fractional part of x, scaled by 2 to the power of its whole part."""
    round_down = x.code.constant(9, "i32")
    fraction = _avx512("mask.reduce", x, round_down)
    return _avx512("mask.scalef", polynomial(fraction, [1, 0.6951163, 0.2276448, 0.0770671]), x)


def _rough_exp(x: Value) -> Value:
    return _rough_power_of_two(x * math.log2(math.e))


def _rough_erfc_of_abs(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.25. GELU's derivative shares its exponential."""
    t = _rough_reciprocal(x.intrinsic("fabs").fma(0.47047, 1))
    return t * polynomial(t, [0.3480242, -0.0958798, 0.7478556]) * _rough_exp(-(x * x))


# The same to within 2e-4, which is far below bfloat16's rounding, in a third of the instructions.
# They need AVX-512.
ROUGH_OPERATIONS: dict[str, Callable[..., Value]] = OPERATIONS | {
    "div": lambda a, b: a * (1 / b if b.is_constant else _rough_reciprocal(b)),
    "max": _rough_maximum,
    "exp": _rough_exp,
    "logistic": lambda x: _rough_reciprocal(_rough_power_of_two(x * -math.log2(math.e)) + 1),
    "erf": partial(_erf, _rough_erfc_of_abs),
    "erfc": partial(_erfc, _rough_erfc_of_abs),
}
