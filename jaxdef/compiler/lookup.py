"""Finds a function's `Program`: in this process, on disk, or else by tracing the function."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxdef.compiler.kernels import autotune
from jaxdef.compiler.program import Program, traced_program, type_of
from jaxdef.compiler.saving import recipes
from jaxdef.compiler.saving.executables import is_on_disk, saved, slot
from jaxdef.compiler.saving.keys import key_of
from jaxdef.core.runtime import disk_cache
from jaxdef.core.runtime.backend import Effort


class _Entry(NamedTuple):
    """What is saved of a program, beside its executable."""

    recipe: bytes
    attributes: dict[str, Any]
    """Its public attributes."""
    timed_choices: dict[str, int]
    """The kernels that were chosen by timing. With these, a new trace gives the same recipe."""
    executable_key: str = ""


class _SavedProgram(Program):
    """A program that prepares weights by a recipe, and is traced only if it must be compiled.

    Args:
        key: its name on disk.
        entry: as it is saved there.
        trace: gives the whole program.
        whole: that program, if the entry has just been made from it.
    """

    def __init__(
        self, key: str, entry: _Entry, trace: Callable[[], Program], whole: Program | None = None
    ) -> None:
        self._key, self._entry, self._trace, self._whole = key, entry, trace, whole
        if whole:
            self._prepared, self._constants = whole._prepared, whole._constants
        else:
            self._prepared, self._constants = recipes.from_bytes(entry.recipe)
        self._steps = whole._steps if whole else []
        vars(self).update(entry.attributes)
        # An executable fits only weights that were prepared by the same recipe.
        self.disk_key = key + hashlib.sha256(entry.recipe).hexdigest()

    def __call__(self, prepared: Sequence[jax.Array], *arguments: Any) -> Any:
        program = self._whole or self._trace()
        assert self._whole or _recipe_of(program) == self._entry.recipe, "tracing must repeat"
        return program(prepared, *arguments)

    def save(self, executable_key: str) -> None:
        """Write its entry. `saved` calls this once it has written an executable for the program."""
        disk_cache.write(self._key, self._entry._replace(executable_key=executable_key))


def _recipe_of(program: Program) -> bytes | None:
    return recipes.to_bytes(program._prepared, program._constants)


def _load_or_trace(key: str, trace: Callable[[], Program]) -> Program:
    entry: _Entry | None = disk_cache.read(key)
    if entry and is_on_disk(entry.executable_key) and autotune.adopt_choices(entry.timed_choices):
        return _SavedProgram(key, entry, trace)
    program = trace()
    recipe = _recipe_of(program)
    if recipe is None:
        return program
    attributes = {name: x for name, x in vars(program).items() if not name.startswith("_")}
    return _SavedProgram(key, _Entry(recipe, attributes, autotune.timed_choices()), trace, program)


def program_for(
    function: Callable[..., Any], weights: Any, *arguments: Any, **options: bool
) -> Program:
    """The cached `Program` of `function(weights, *arguments)`, traced in full float32.

    Only the shapes and types of `weights` and `arguments` are read. `options` are those of
    `traced_program`.
    """
    types = jax.tree.map(type_of, (weights, *arguments))
    trace = functools.partial(traced_program, function, *types, **options)
    key = key_of(Program, function, types, options)
    return slot(key).get(functools.partial(_load_or_trace, key, trace)) if key else trace()


def _run(program: Program, prepared: Sequence[jax.Array], arguments: Any) -> Any:
    return program(prepared, *arguments)


@functools.cache
def _runner(effort: Effort) -> Callable[..., Any]:
    return saved(_run, effort=effort, static=1)


def optimised(
    function: Callable[..., Any], *, effort: Effort = "hot", **options: bool
) -> Callable[..., Any]:
    """Like `jit`, for a `function(weights, *arguments)` that is called with concrete arrays.

    `options` are as for `program_for`. The result's `program(weights, *arguments)` only traces, and
    its `each(weights, calls)` takes several tuples of arguments, all of the same types.
    """

    def find(weights: Any, *arguments: Any) -> Program:
        return program_for(function, weights, *arguments, **options)

    def each(weights: Any, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        program = find(weights, *calls[0])
        prepared = program.prepare(weights)
        return [_runner(effort)(program, prepared, arguments) for arguments in calls]

    def call(weights: Any, *arguments: Any) -> Any:
        return each(weights, [arguments])[0]

    call.program, call.each = find, each  # type: ignore[attr-defined]
    return call
