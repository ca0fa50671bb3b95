"""Builds a function in LLVM IR, with Python's operators and `with` blocks.

`Code` collects the lines of one function. Each operation on a `Value` or a `Pointer` appends an
instruction, and returns the value that names its result. For example, this doubles `count` floats:

    code = Code(8, POINTER, INT)
    data, count = code.arguments[0].at(FLOAT), code.arguments[1]
    for offset, mask in code.vectors(count):
        (data + offset).store((data + offset).load(mask) * 2, mask)
    function = code.finish()

A `kind` is an LLVM type, as text: `i64`, `float`, `ptr`, or a vector such as `<8 x float>`.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.machine import has_bfloat16_instructions

INT, FLOAT, POINTER = "i64", "float", "ptr"
# An element in memory that is the upper half of a float. Vectors of it are loaded as floats, and
# floats are rounded when they are stored, so a kernel's arithmetic is the same for both types.
BFLOAT = "i16"


def _element(kind: str) -> str:
    """The element type of a vector type, or a scalar type itself."""
    return kind.rstrip(">").rpartition(" ")[2]


def _like(kind: str, element: str) -> str:
    """The type with as many elements as `kind`, but of type `element`."""
    return kind.replace(_element(kind), element)


def _suffix(kind: str) -> str:
    """A type as an intrinsic's name spells it, such as `v8f32`."""
    return kind.replace("<", "v").replace(" x ", "").replace("float", "f32").rstrip(">")


@dataclasses.dataclass(frozen=True)
class Value:
    """An integer, a float, or a vector of either. Its operators emit instructions."""

    code: "Code"
    kind: str
    text: str
    """How the IR spells it: a register such as `%v3`, or a constant."""

    def __str__(self) -> str:
        return f"{self.kind} {self.text}"

    @property
    def is_constant(self) -> bool:
        return not self.text.startswith("%")

    def coerce(self, other: Any) -> "Value":
        """A Python number as a constant of this value's type. A `Value` is returned as it is."""
        return other if isinstance(other, Value) else self.code.constant(other, self.kind)

    def apply(self, on_integers: str, on_floats: str, other: Any, kind: str = "") -> "Value":
        """Emit a binary instruction, whose name depends on this value's element type."""
        name = on_floats if _element(self.kind) == FLOAT else on_integers
        return self.code.emit(kind or self.kind, f"{name} {self}, {self.coerce(other).text}")

    def compare(self, on_integers: str, on_floats: str, other: Any) -> "Value":
        """Emit a comparison, with the predicate that suits this value's element type."""
        return self.apply(f"icmp {on_integers}", f"fcmp {on_floats}", other, _like(self.kind, "i1"))

    def cast(self, how: str, element: str) -> "Value":
        """Convert each element with the instruction `how`, such as `trunc` or `sitofp`."""
        kind = _like(self.kind, element)
        return self.code.emit(kind, f"{how} {self} to {kind}")

    def intrinsic(self, name: str, *others: Any) -> "Value":
        """Call `llvm.<name>`, such as `smin` or `fabs`, on this value and the others."""
        arguments = self, *map(self.coerce, others)
        return self.code.call(f"llvm.{name}.{_suffix(self.kind)}", self.kind, *arguments)

    def fma(self, factor: Any, addend: Any) -> "Value":
        """`self * factor + addend`, rounded once."""
        return self.intrinsic("fma", factor, addend)

    def fma_of_pairs(self, factor: "Value", addend: "Value") -> "Value":
        """As `fma`, where each element of both factors holds two bfloat16s. It adds both products.

        Without AVX-512 BF16 the same sums are made from float32 products, which are exact.
        """
        code = self.code
        if code.has_bfloat16_instructions:
            kind = f"<{2 * code.width} x bfloat>"
            pairs = (code.emit(kind, f"bitcast {x} to {kind}") for x in (self, factor))
            return code.call("llvm.x86.avx512bf16.dpbf16ps.512", addend.kind, addend, *pairs)
        for name, operand in ("and", -(1 << 16)), ("shl", 16):
            words = (x.cast("bitcast", "i32").apply(name, "", operand) for x in (self, factor))
            left, right = (x.cast("bitcast", FLOAT) for x in words)
            addend = left.fma(right, addend)
        return addend

    def fma_of_quads(self, factor: "Value", addend: "Value") -> "Value":
        """As `fma_of_pairs`, for four unsigned bytes here and four signed ones in `factor`.

        The sums are 32-bit integers. All three are given as the bits of floats, as is the result.
        """
        left, right, total = (x.cast("bitcast", "i32") for x in (self, factor, addend))
        if self.code.has_bfloat16_instructions:
            total = self.code.call("llvm.x86.avx512.vpdpbusd.512", total.kind, total, left, right)
        else:
            for shift in (0, 8, 16, 24):
                unsigned = left.apply("shl", "", shift).apply("lshr", "", 24)
                total += unsigned * right.apply("shl", "", shift).apply("ashr", "", 24)
        return total.cast("bitcast", FLOAT)

    def rounded(self) -> "Value":
        """A vector of floats as the bits of the nearest bfloat16s, with ties going to even."""
        code = self.code
        if code.has_bfloat16_instructions:
            halves = code.call("llvm.x86.avx512bf16.cvtneps2bf16.512", code.vector("bfloat"), self)
            return halves.cast("bitcast", BFLOAT)
        bits = self.cast("bitcast", "i32")
        is_odd = bits.apply("lshr", "", 16).apply("and", "", 1)
        nearest = (bits + is_odd + 0x7FFF).apply("lshr", "", 16)
        return self.compare("", "uno", self).where(0x7FC0, nearest).cast("trunc", BFLOAT)

    def widened(self) -> "Value":
        """Undo `rounded`: a vector of bfloat16s as floats."""
        return self.cast("zext", "i32").apply("shl", "", 16).cast("bitcast", FLOAT)

    def shuffled(self, other: "Value", places: Sequence[int]) -> "Value":
        """The elements at `places` of this vector and `other`, laid end to end."""
        numbers = f"<{len(places)} x i32> <{', '.join(f'i32 {x}' for x in places)}>"
        kind = f"<{len(places)} x {_element(self.kind)}>"
        return self.code.emit(kind, f"shufflevector {self}, {other}, {numbers}")

    def combined(self, operation: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine a vector's elements by an operation, and put the result in all of them."""
        vector, width = self, self.code.width
        for level in range(width.bit_length() - 1):
            swapped = vector.shuffled(vector, [i ^ (1 << level) for i in range(width)])
            vector = operation(vector, swapped)
        return vector

    def first(self) -> "Value":
        """A vector's first element."""
        return self.code.emit(_element(self.kind), f"extractelement {self}, i32 0")

    def where(self, if_true: Any, if_false: Any) -> Any:
        """Select between two values or two pointers, with this value as the condition."""
        if isinstance(if_true, Pointer):
            return Pointer(self.where(if_true.address, if_false.address), if_true.element)
        like = if_true if isinstance(if_true, Value) else if_false
        return self.code.emit(
            like.kind, f"select {self}, {like.coerce(if_true)}, {like.coerce(if_false)}"
        )

    def splat(self) -> "Value":
        """A vector with this scalar in every element."""
        kind = self.code.vector(self.kind)
        first = self.code.emit(kind, f"insertelement {kind} poison, {self}, i32 0")
        places = f"{self.code.vector('i32')} zeroinitializer"
        return self.code.emit(kind, f"shufflevector {first}, {kind} poison, {places}")

    def at(self, element: str) -> "Pointer":
        """This address as a pointer to elements of the given type."""
        return Pointer(self, element)

    def __add__(self, other: Any) -> "Value":
        return self.apply("add", "fadd", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("sub", "fsub", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.coerce(other) - self

    def __mul__(self, other: Any) -> "Value":
        return self.apply("mul", "fmul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("sdiv", "fdiv", other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.coerce(other) / self

    def __neg__(self) -> "Value":
        return self.code.emit(self.kind, f"fneg {self}")

    def __lt__(self, other: Any) -> "Value":
        return self.compare("slt", "olt", other)

    def __gt__(self, other: Any) -> "Value":
        return self.compare("sgt", "ogt", other)

    def __ge__(self, other: Any) -> "Value":
        return self.compare("sge", "oge", other)

    def equals(self, other: Any) -> "Value":
        return self.compare("eq", "oeq", other)


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A typed address. Addition and indexing count elements, as in C."""

    address: Value
    element: str

    def __str__(self) -> str:
        return str(self.address)

    def __add__(self, count: Any) -> "Pointer":
        code = self.address.code
        step = count if isinstance(count, Value) else code.constant(count)
        return code.emit(POINTER, f"getelementptr {self.element}, {self}, {step}").at(self.element)

    def __getitem__(self, index: Any) -> Value:
        """Load one element. A 32-bit integer is widened to 64 bits."""
        value = self.address.code.emit(self.element, f"load {self.element}, {self + index}")
        return value.cast("sext", INT) if self.element == "i32" else value

    def __setitem__(self, index: Any, value: Any) -> None:
        code = self.address.code
        value = value if isinstance(value, Value | Pointer) else code.constant(value, self.element)
        code.write(f"store {value}, {self + index}")

    def load(self, mask: Value | None = None) -> Value:
        """Load a vector. Elements outside the mask are zero, and their memory is not touched."""
        vector = self.load_as_stored(mask)
        return vector.widened() if self.element == BFLOAT else vector

    def load_as_stored(self, mask: Value | None = None) -> Value:
        """As `load`, but bfloat16s are not widened."""
        code = self.address.code
        kind = code.vector(self.element)
        if mask is None:
            return code.emit(kind, f"load {kind}, {self}, align 1")
        rest = code.constant(1, "i32"), mask, code.constant(0, kind)
        return code.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, self.address, *rest)

    def store(self, vector: Value, mask: Value | None = None) -> None:
        """Store a vector, or only the elements inside the mask."""
        code = self.address.code
        if self.element == BFLOAT and vector.kind == code.vector():
            vector = vector.rounded()
        if mask is None:
            code.write(f"store {vector}, {self}, align 1")
        else:
            arguments = vector, self.address, code.constant(1, "i32"), mask
            code.call(f"llvm.masked.store.{_suffix(vector.kind)}.p0", "void", *arguments)

    def prefetch(self) -> None:
        """Fetch this line into the second-level cache. An invalid address does no damage."""
        code = self.address.code
        options = (code.constant(x, "i32") for x in (0, 2, 1))
        code.call("llvm.prefetch.p0", "void", self.address, *options)

    def add_atomically(self, amount: Any) -> Value:
        """Add to the integer here, and return its value from before the addition."""
        code = self.address.code
        return code.emit(INT, f"atomicrmw add {self}, {code.constant(0).coerce(amount)} acq_rel")


class Code:
    """A function under construction, with vectors of `width` and arguments of types `kinds`."""

    def __init__(self, width: int, *kinds: str) -> None:
        self.width, self._numbers = width, itertools.count()
        self.arguments = [Value(self, kind, f"%a{i}") for i, kind in enumerate(kinds)]
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, None] = {}
        self._calls: dict[Function, None] = {}
        self.has_bfloat16_instructions = width == 16 and has_bfloat16_instructions()

    def vector(self, element: str = FLOAT) -> str:
        """The type of a vector of such elements."""
        return f"<{self.width} x {element}>"

    def constant(self, number: Any, kind: str = INT) -> Value:
        element = _element(kind)
        if element == FLOAT:
            text = "0x" + struct.pack(">d", np.float32(number)).hex()
        elif isinstance(number, Function):
            self._calls[number] = None
            text = f"@{number.name}"
        else:
            text = f"inttoptr (i64 {number} to ptr)" if element == POINTER else str(int(number))
        return Value(self, kind, text if element == kind else f"splat ({element} {text})")

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, kind: str, instruction: str) -> Value:
        """Append an instruction whose result has the type `kind`, and return that result."""
        value = Value(self, kind, f"%v{next(self._numbers)}")
        self.write(instruction if kind == "void" else f"{value.text} = {instruction}")
        return value

    def call(self, function: str | Function | Value, returns: str, *arguments: Any) -> Value:
        """Call a function of LLVM or libc by name, a generated one, or one at an address."""
        values = [
            x.address if isinstance(x, Pointer) else self.constant(0).coerce(x) for x in arguments
        ]
        if isinstance(function, str):
            kinds = ", ".join(x.kind for x in values)
            self._declared[f"declare {returns} @{function}({kinds})"] = None
            target = f"@{function}"
        else:
            target = self.constant(0, POINTER).coerce(function).text
        return self.emit(returns, f"call {returns} {target}({', '.join(map(str, values))})")

    def array(self, element: str, count: int = 1) -> Pointer:
        """Allocate an array on the stack."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca [{count} x {element}], align 64")
        return Value(self, POINTER, name).at(element)

    def variable(self, first: Value) -> Pointer:
        """A mutable variable, read and written as `variable[0]`. LLVM keeps it in a register."""
        cell = self.array(first.kind)
        cell[0] = first
        return cell

    def _labels(self, count: int) -> Sequence[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """What the block emits runs only if the condition holds."""
        body, after = self._labels(2)
        self.write(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.write(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        """What the block emits is repeated while the condition holds."""
        body, after = self._labels(2)
        self.write(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.write(f"br {condition()}, label %{body}, label %{after}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Emit a loop over `range(start, stop, step)`, and yield its counter."""
        counter = self.variable(self.constant(0).coerce(start))
        with self.while_(lambda: counter[0] < stop):
            yield counter[0]
            counter[0] = counter[0] + step

    def iota(self) -> Value:
        """The vector 0, 1, 2 and so on."""
        return Value(
            self, self.vector("i32"), f"<{', '.join(f'i32 {i}' for i in range(self.width))}>"
        )

    def prefix_mask(self, count: Value) -> Value:
        """A mask that is true for a vector's first `count` elements."""
        return self.iota() < count.cast("trunc", "i32").splat()

    def vectors(
        self, count: Value, start: Any = 0, whole: bool = False
    ) -> Iterator[tuple[Value, Value | None]]:
        """Emit a loop over `count` floats, a vector at a time, and yield the offset and the mask.

        The caller's `for` body first emits the loop over whole vectors, with no mask. Unless all
        are known to be `whole`, it then runs again to emit the code for the remainder.
        """
        stop = count.apply("and", "", -self.width)
        with self.loop(start, stop, self.width) as offset:
            yield offset, None
        if not whole:
            with self.when(stop < count):
                yield stop, self.prefix_mask(count - stop)

    def finish(self, optimised: bool = True) -> Function:
        """The whole function. It returns null, which is XLA's success."""
        attributes = "nounwind" if optimised else "nounwind noinline optnone"
        head = f"({', '.join(map(str, self.arguments))}) {attributes} {{"
        body = "\n".join([head, *self._variables, *self._lines, "ret ptr null\n}"])
        name = "jaxdef_" + hashlib.sha256(body.encode()).hexdigest()[:24]
        return Function(name, f"define ptr @{name}{body}", (*self._declared,), (*self._calls,))
