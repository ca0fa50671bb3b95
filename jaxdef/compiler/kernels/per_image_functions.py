"""What the `per_image` kernel can compute: the arithmetic of attacks and of their random draws."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from jaxdef.compiler.kernels.functions import OPERATIONS, polynomial
from jaxdef.compiler.kernels.llvm_builder import FLOAT, Value

INTEGER, BOOLEAN = "i32", "i1"
_ROOT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
# Giles, "Approximating the erfinv function", 2010: for the centre and the tails, from the constant.
_CENTRE = (
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
)
_TAILS = (
    *(2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773),
    *(-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257),
)


def _extreme(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """The maximum or the minimum, which like XLA's is NaN if either input is."""
    a, b = (b, a) if b.is_constant else (a, b)  # LLVM then drops the test for NaN.
    return a.compare("ne", "uno", a).where(a, beats(a, b).where(a, b))


def _log1p(x: Value) -> Value:
    """With 1 + x = 2ⁿ·m and m near 1, it is n·ln 2 + 2·artanh((m − 1) / (m + 1))."""
    total = x + 1
    bits = total.cast("bitcast", INTEGER) - _ROOT_HALF_BITS
    power = bits.apply("ashr", "", 23).cast("sitofp", FLOAT)
    near_one = (bits.apply("and", "", (1 << 23) - 1) + _ROOT_HALF_BITS).cast("bitcast", FLOAT)
    ratio = (near_one - 1) / (near_one + 1)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    result = power.fma(math.log(2), series + (x - (total - 1)) / total)  # Undo the sum's rounding.
    otherwise = total.equals(0).where(x.coerce(-math.inf), math.nan)
    return (total > 0).where((total < math.inf).where(result, total), otherwise)


def _erf_inv(x: Value) -> Value:
    depth = -_log1p(-(x * x))
    tails = polynomial(depth.intrinsic("sqrt") - 3, _TAILS)
    factor = (depth < 5).where(polynomial(depth - 2.5, _CENTRE), tails)
    return x * depth.equals(math.inf).where(depth, factor)


def _shift_right(x: Value, bits: Value) -> Value:
    return bits.compare("ult", "", 32).where(x.apply("lshr", "", bits), 0)


_ARITHMETIC = "add", "sub", "mul", "max", "min", "gt", "ge", "lt", "le", "eq", "ne", "select_n"
_OF_FLOATS = "div", "neg", "abs", "sign", "square", "sqrt", "log1p", "erf_inv", "is_finite"
_BITWISE = "and", "or", "xor", "select_n"

# For each type of input: how a kernel holds it, and the operations that can take it.
TYPES = {
    np.dtype(np.float32): (FLOAT, {*_ARITHMETIC, *_OF_FLOATS, "to_bool", "bits_to_int32"}),
    np.dtype(np.int32): (INTEGER, {*_ARITHMETIC, *_BITWISE, "to_bool", "to_float32"}),
    np.dtype(np.uint32): (INTEGER, {*_BITWISE, "shift_right_logical", "bits_to_float32"}),
    np.dtype(bool): (BOOLEAN, {*_BITWISE, "not", "bool_to_float", "to_int32"}),
}

FUNCTIONS: dict[str, Callable[..., Value]] = OPERATIONS | {
    "max": partial(_extreme, Value.__gt__),
    "min": partial(_extreme, Value.__lt__),
    "ne": lambda a, b: a.compare("ne", "une", b),
    "xor": lambda a, b: a.apply("xor", "", b),
    "shift_right_logical": _shift_right,
    "sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    "log1p": _log1p,
    "erf_inv": _erf_inv,
    "is_finite": lambda x: x.intrinsic("fabs") < math.inf,
    "to_bool": lambda x: x.compare("ne", "une", 0),
    "to_int32": lambda x: x.cast("zext", INTEGER),
    "to_float32": lambda x: x.cast("sitofp", FLOAT),
    "bits_to_int32": lambda x: x.cast("bitcast", INTEGER),
    "bits_to_float32": lambda x: x.cast("bitcast", FLOAT),
}

# Each reduction's operation and starting value, and the elements that it can take.
REDUCTIONS = {
    "reduce_sum": ("add", 0, (FLOAT, INTEGER)),
    "reduce_max": ("max", -math.inf, (FLOAT,)),
    "reduce_min": ("min", math.inf, (FLOAT,)),
    "reduce_and": ("and", 1, (BOOLEAN,)),
    "reduce_or": ("or", 0, (BOOLEAN,)),
}
