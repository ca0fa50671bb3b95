"""`saved`, a `jit` whose executables are kept on disk together with the kernels that they call."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src.config import persistent_cache_min_compile_time_secs
from jax._src.util import cache
from jax.experimental import serialize_executable

from jaxdef.compiler.kernels import runtime
from jaxdef.compiler.saving.keys import can_save, key_of
from jaxdef.core.runtime import disk_cache
from jaxdef.core.runtime.backend import Effort, compiled, note_program

_CUSTOM_CALL = re.compile(r'custom_call @"?([^"(\s]+)')


class _Entry(NamedTuple):
    executable: bytes
    kernels: runtime.Kernels
    results: Any
    """The tree structure of the results, or None if the caller has traced them."""


class Slot:
    """Holds a value that is made once. A second thread waits until the first one has made it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: Any = None

    def get(self, make: Callable[[], Any]) -> Any:
        with self._lock:
            if self._value is None:
                self._value = make()
        return self._value


# JAX's own kind of cache, which is keyed by its settings and emptied by `jax.clear_caches`.
@cache()
def slot(*key: Any) -> Slot:
    return Slot()


def is_on_disk(key: str) -> bool:
    """Whether the executable with this key is saved and undamaged."""
    return disk_cache.read(key) is not None


def _load(key: str, arguments: Sequence[Any], results: Any = None) -> Callable[..., Any] | None:
    """The saved executable, or None. `results` is their structure, if the entry has none."""
    entry: _Entry | None = disk_cache.read(key)
    if entry is None:
        return None
    try:
        runtime.load_kernels(entry.kernels)
        structure = jax.tree.structure((arguments, {}))
        results = results if entry.results is None else entry.results
        return serialize_executable.deserialize_and_load(entry.executable, structure, results)
    except Exception:  # XLA has rejected it, so it is compiled and written again.
        return None


def _compile(key: str | None, lowered: Any, kernels: runtime.Kernels, with_results: bool) -> Any:
    """Compile and save an executable."""
    with persistent_cache_min_compile_time_secs(math.inf):  # Keeps it out of JAX's own cache.
        executable = lowered.compile()
    if key:
        with contextlib.suppress(ValueError, NotImplementedError, RuntimeError):  # Not all can be.
            data, _, results = serialize_executable.serialize(executable)
            disk_cache.write(key, _Entry(data, kernels, results if with_results else None))
    return executable


def _find(
    jitted: Any, identity: Any, static: tuple[Any, ...], arguments: tuple[Any, ...]
) -> Callable[..., Any]:
    """What runs the function on such `arguments`: from the disk, or else compiled now."""
    leaves, structure = jax.tree.flatten(arguments)
    avals = map(jax.typeof, leaves)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    key = key_of(identity, static, jax.tree.unflatten(structure, types))
    if key and (found := _load(key, arguments)):
        note_program()
        return found
    lowered = jitted.lower(*static, *arguments)
    text = lowered.as_text()
    # Any other custom call, such as a callback, has state that only this process holds.
    kernels = runtime.export_kernels(_CUSTOM_CALL.findall(text))
    if kernels is None:
        return functools.partial(jitted, *static)
    if key:
        executable = _compile(key, lowered, kernels, with_results=True)
        for program in static:
            if hasattr(program, "save"):
                program.save(key)
        return executable
    results, results_structure = jax.tree.flatten(lowered.out_info)
    key = key_of(identity[1:], text, types, repr(results))
    found = _load(key, arguments, results_structure) if key else None
    return found or _compile(key, lowered, kernels, with_results=False)


def saved(
    function: Callable[..., Any], *, effort: Effort = "usual", static: int = 0, **jit_options: Any
) -> Callable[..., Any]:
    """As `compiled`, but a later process finds the executable on disk.

    The first `static` arguments are static. The result's `ahead(*arguments)` compiles without
    running. A hot function gets a light effort for a `Program` that leaves XLA little to do.
    """

    # An executable that JAX has read from its own cache would be saved without its code. A name of
    # its own keeps this one from being found there.
    def to_be_saved(*arguments: Any) -> Any:
        return function(*arguments)

    to_be_saved.__name__ = f"saved_{function.__name__}"

    @functools.cache
    def plain_and_savable(effort: Effort) -> tuple[Any, Any]:
        options: dict[str, Any] = {"effort": effort, "static_argnums": range(static), **jit_options}
        # Keep unused arguments, so that the program's text shows which of them it reads.
        return compiled(function, **options), compiled(to_be_saved, keep_unused=True, **options)

    def runner(*arguments: Any) -> Callable[..., Any]:
        constants, rest = arguments[:static], arguments[static:]
        is_light = any(getattr(x, "is_bound_by_kernels", False) for x in constants)
        chosen = "light" if effort == "hot" and is_light else effort
        plain, savable = plain_and_savable(chosen)
        leaves, structure = jax.tree.flatten(rest) if can_save() else ([], None)
        if structure is None or any(isinstance(x, jax.core.Tracer) for x in leaves):
            return functools.partial(plain.jitted(), *constants)
        jitted = savable.jitted()
        find = functools.partial(_find, jitted, (function, chosen, jit_options), constants, rest)
        types = (getattr(x, "aval", None) or jax.typeof(x) for x in leaves)  # The first is quicker.
        return slot(jitted, constants, structure, *types).get(find)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return runner(*arguments)(*arguments[static:])

    def ahead(*arguments: Any) -> None:
        run = runner(*arguments)
        if isinstance(run, functools.partial):
            run.func.lower(*arguments).compile()  # type: ignore[attr-defined]

    call.jitted, call.ahead = plain_and_savable(effort)[0].jitted, ahead  # type: ignore[attr-defined]
    return call
