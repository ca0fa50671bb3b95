"""The kernel for an attack's own arithmetic, which runs a `Routine` on one image after another.

A routine's values are *rows*, with an element for each of an image's values, and *scalars*, with
one for the image. The kernel *sweeps* along the rows once for each level of reductions. The image
stays in the cache meanwhile, even through a bisection, where XLA would read all the images for
each operation. A scalar is held as a vector that repeats it, so the same functions serve both.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import FLOAT, Code, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.per_image_functions import BOOLEAN, FUNCTIONS, INTEGER, REDUCTIONS
from jaxdef.compiler.kernels.plan import NO_TABLE, Partial, Plan, split
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Driver
from jaxdef.compiler.kernels.tiles import ceil_div

# A sum is made of partial sums of at least this many vectors, so that it rounds less.
_LEAST_BLOCK = 64


class Step(NamedTuple):
    """One value of a routine.

    Its name is one of `FUNCTIONS` or `REDUCTIONS`, or else one of these, with that `detail`:

    - `input`: its position among the inputs, and whether all images share it.
    - `number`: its value, as text.
    - `while`: the routines of its condition and its body, which take all of its inputs. The body's
      outputs replace the last inputs.
    - `carried`: the position of that output of a loop's body whose last value it is.
    """

    name: str
    element: str
    length: int = 1
    """How many elements it has for each image, or for a reduction, how many it reads."""
    inputs: tuple[int, ...] = ()
    """The numbers of earlier steps."""
    detail: Any = None

    @property
    def is_row(self) -> bool:
        return self.length > 1 and self.name not in REDUCTIONS


class Routine(NamedTuple):
    """The work on one image."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


def _in_memory(element: str) -> str:
    return "i8" if element == BOOLEAN else element


def _loaded(value: Value, pointer: Pointer) -> Value:
    return value.compare("ne", "", 0) if pointer.element == "i8" else value


def _to_store(value: Value, pointer: Pointer) -> Value:
    return value.cast("zext", "i8") if pointer.element == "i8" else value


def _scalar_at(pointer: Pointer) -> Value:
    value = pointer[0].cast("trunc", INTEGER) if pointer.element == INTEGER else pointer[0]
    return _loaded(value, pointer).splat()


class _Scratch:
    """Hands out scratch memory, and counts the floats."""

    def __init__(self, start: Pointer) -> None:
        self._start, self.size = start, 0

    def row(self, step: Step) -> Pointer:
        place = self._start + self.size
        self.size += ceil_div(step.length, 16) * 16
        return place.address.at(_in_memory(step.element))


class _Emitter:
    """Emits one routine. `places` says where to write the rows among its outputs."""

    def __init__(
        self, code: Code, scratch: _Scratch, routine: Routine, places: dict[int, Pointer]
    ) -> None:
        self.code, self.scratch, self.places = code, scratch, places
        self.steps, self.outputs = routine
        self.known: dict[int, Any] = {}
        """The steps that have been emitted: a `Value` for a scalar, and a `Pointer` for a row."""

    def run(self, inputs: Sequence[Value | Pointer]) -> list[Any]:
        """Emit all the steps, with as few sweeps as their reductions allow."""
        steps, known = self.steps, self.known
        known |= {i: inputs[x.detail[0]] for i, x in enumerate(steps) if x.name == "input"}
        in_loops = {i for x in steps if x.name == "while" for i in x.inputs}
        while True:
            ready: list[int] = []
            for i, step in ((i, x) for i, x in enumerate(steps) if i not in known):
                missing = [x for x in step.inputs if x not in known]
                if step.length == 1 and not missing:
                    known[i] = self._scalar(step, [known[x] for x in step.inputs])
                elif step.length > 1 and all(x in ready and steps[x].is_row for x in missing):
                    ready.append(i)
            goals = [i for i in ready if i in self.places or i in in_loops or not steps[i].is_row]
            if not goals:
                return [known[i] for i in self.outputs]
            self._sweep([i for i in goals if steps[i].length == steps[goals[0]].length])

    def _scalar(self, step: Step, inputs: list[Any]) -> Any:
        match step.name:
            case "number":
                number = float(step.detail) if step.element == FLOAT else int(step.detail)
                return self.code.constant(number, self.code.vector(step.element))
            case "while":
                condition, body = step.detail
                return self._loop(condition, body, inputs)
            case "carried":
                return inputs[0][step.detail]
        return FUNCTIONS[step.name](*inputs)

    def _loop(self, condition: Routine, body: Routine, inputs: list[Any]) -> list[Value]:
        fixed = inputs[: -len(body.outputs)]
        cells = [self.code.variable(x) for x in inputs[len(fixed) :]]

        def call(routine: Routine) -> list[Value]:
            emitter = _Emitter(self.code, self.scratch, routine, {})
            return emitter.run([*fixed, *(x[0] for x in cells)])

        with self.code.while_(lambda: call(condition)[0].first()):
            for cell, value in zip(cells, call(body), strict=True):
                cell[0] = value
        return [x[0] for x in cells]

    def _sweep(self, goals: list[int]) -> None:
        """Emit one pass that computes these rows and reductions. It stores rows needed later."""
        code, steps, length = self.code, self.steps, self.steps[goals[0]].length
        needed = set(goals)
        for i in reversed(range(len(steps))):
            if i in needed:
                needed.update(x for x in steps[i].inputs if x not in self.known)
        later = {x for i, step in enumerate(steps) if i not in needed for x in step.inputs}
        stored = {
            i: self.places.get(i) or self.scratch.row(steps[i])
            for i in sorted(needed & {*later, *self.places})
            if steps[i].is_row
        }
        reductions = {i: REDUCTIONS[steps[i].name] for i in goals if not steps[i].is_row}
        combine = {i: FUNCTIONS[name] for i, (name, _, _) in reductions.items()}
        empty = {
            i: code.constant(start, code.vector(steps[i].element))
            for i, (_, start, _) in reductions.items()
        }

        def one_vector(offset: Value, mask: Value | None, totals: dict[int, Pointer]) -> None:
            values: dict[int, Value] = {}
            for i in sorted(needed):
                for x in (x for x in steps[i].inputs if x not in values):
                    held = self.known[x]
                    is_row = isinstance(held, Pointer)
                    values[x] = _loaded((held + offset).load(mask), held) if is_row else held
                inputs = [values[x] for x in steps[i].inputs]
                if i in totals:
                    term = mask.where(inputs[0], empty[i]) if mask else inputs[0]
                    totals[i][0] = combine[i](term, totals[i][0])
                else:
                    values[i] = FUNCTIONS[steps[i].name](*inputs)
            for i, place in stored.items():
                (place + offset).store(_to_store(values[i], place), mask)

        whole = length - length % code.width
        block = code.width * max(math.isqrt(length // code.width), _LEAST_BLOCK)
        totals = {i: code.variable(x) for i, x in empty.items()}
        with code.loop(0, whole, block) as first:
            parts = {i: code.variable(x) for i, x in empty.items()}
            with code.loop(first, (first + block).intrinsic("smin", whole), code.width) as offset:
                one_vector(offset, None, parts)
            for i, total in totals.items():
                total[0] = combine[i](parts[i][0], total[0])
        if whole < length:
            one_vector(
                code.constant(whole), code.prefix_mask(code.constant(length - whole)), totals
            )
        self.known |= stored | {i: x[0].combined(combine[i]) for i, x in totals.items()}


@functools.cache
def _emit(width: int, routine: Routine) -> tuple[Function, int]:
    """The driver, whose task is a run of images, and the floats of scratch memory that it needs."""
    driver, steps = Driver(width), routine.steps
    code, scratch = driver.code, _Scratch(driver.scratch)
    inputs = [x for x in steps if x.name == "input"]
    with code.loop(driver.task[0], driver.task[0] + driver.task[1]) as image:

        def place(buffer: int, step: Step, is_shared: bool = False) -> Pointer:
            stride = 0 if is_shared else step.length if step.is_row else 1
            start = driver.buffers[FIRST_INPUT + buffer].at(_in_memory(step.element))
            return start + image * stride

        sources = [(place(i, x, x.detail[1]), x.is_row) for i, x in enumerate(inputs)]
        places = {x: place(i, steps[x]) for i, x in enumerate(routine.outputs, len(inputs))}
        rows = {i: x for i, x in places.items() if steps[i].is_row}
        emitter = _Emitter(code, scratch, routine, rows)
        results = emitter.run([x if is_row else _scalar_at(x) for x, is_row in sources])
        for (i, pointer), value in zip(places.items(), results, strict=True):
            if i not in rows:
                pointer[0] = _to_store(value.first(), pointer)
    return code.finish(), scratch.size


def _generate(width: int, routine: Routine) -> Function:
    return _emit(width, routine)[0]


def plan(machine: Machine, images: int, routine: Routine) -> Plan:
    """Plan a routine whose outputs are distinct, and whose `input` steps come in their order."""
    return Plan(
        driver=Partial(_generate, (machine.width, routine)),
        table=NO_TABLE,
        pack=None,
        tasks=np.array(split(images, machine.threads)),
        scratch=max(_emit(machine.width, routine)[1], 1),
        zeros=0,
        work=images * sum(x.length for x in routine.steps) / machine.width,
    )
