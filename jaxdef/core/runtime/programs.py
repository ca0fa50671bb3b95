"""Freeing the programs of earlier models, so that one process can take any number of models.

JAX keeps thousands of traces and compiled programs, and through them the models' weights. On a
CPU a program also takes up to thousands of memory mappings, and XLA crashes at Linux's limit.
"""

import ctypes
import dataclasses
import gc
import mmap
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.api_util import donation_vector
from jax.extend.core import get_opaque_trace_state

from jaxdef.core.runtime import backend
from jaxdef.core.runtime.forks import check_not_forked

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_PAGES = Path("/proc/self/statm")
# Programs are freed once the process has grown by this much since they were last freed.
_MOST_GROWTH = 384 << 20
# This many models are kept whatever their size, so that taking turns does not recompile them.
_FEWEST_MODELS = 3
# Programs are always freed after this many models, since the process's size does not show an
# accelerator's memory.
_MOST_MODELS = 64
# A known model counts as a new one after this many more traces. Its key may only match another
# model's, or it may be attacked in ever new ways.
_TRACES_A_MODEL = 32


@dataclasses.dataclass
class _SinceFreed:
    """What the process held after its programs were last freed, and what has come since."""

    mappings: int = 0
    resident_bytes: int | None = None
    """Until programs are first freed, the size when the first model came."""
    models: list[int] = dataclasses.field(default_factory=list)
    traces_at_last_model: int = 0
    traces_at_last_check: int = 0


_since_freed = _SinceFreed()


def _count_mappings() -> int:
    return _MAPPINGS.read_bytes().count(b"\n") if _MAPPINGS.exists() else 0


def _resident_bytes() -> int:
    return int(_PAGES.read_bytes().split()[1]) * mmap.PAGESIZE if _PAGES.exists() else 0


def _return_unused_memory() -> None:
    """Hand freed memory back to the system. glibc would keep it, and it would count as growth."""
    gc.collect()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


def _free_programs() -> None:
    global _since_freed
    jax.clear_caches()
    # `clear_caches` misses this cache, whose keys hold the static arguments of our programs.
    donation_vector.cache_clear()
    _return_unused_memory()
    _since_freed = _SinceFreed(_count_mappings(), _resident_bytes())


def _has_used_mappings(share: float) -> bool:
    """Whether this share of the mappings that were left after the last freeing is now in use."""
    if not _MOST_MAPPINGS.exists():
        return False
    room = int(_MOST_MAPPINGS.read_bytes()) - _since_freed.mappings
    return _count_mappings() - _since_freed.mappings > share * room


def _has_grown() -> bool:
    """Whether the process has grown enough, over enough models, to free its programs."""
    if _since_freed.resident_bytes is None:
        _since_freed.resident_bytes = _resident_bytes()
    most = _since_freed.resident_bytes + _MOST_GROWTH
    if len(_since_freed.models) < _FEWEST_MODELS or _resident_bytes() <= most:
        return False
    _return_unused_memory()
    return _resident_bytes() > most


def _is_tracing() -> bool:
    """Whether the caller is inside `jit` or another transformation, which needs its caches."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here != get_opaque_trace_state()


def make_room_for_programs() -> None:
    """Free the programs if memory mappings run short. Call this between pieces of work."""
    if _has_used_mappings(1 / 2):
        _free_programs()


def make_room_for(model: Any, image_shape: tuple[int, ...]) -> None:
    """Call this before work on a model, which is any pytree. A forked process is refused.

    Programs are freed when a new model comes, so that the one in use is not compiled again. Only
    a shortage of mappings frees them under a known model.
    """
    check_not_forked()
    if _is_tracing():
        return
    leaves, structure = jax.tree.flatten(model)
    # Identify the model by its structure's text, since the structure itself would keep it alive.
    key = hash((str(structure), image_shape, *map(np.shape, leaves)))
    traces = backend.count_traces()
    is_new = key not in _since_freed.models
    if is_new or traces - _since_freed.traces_at_last_model > _TRACES_A_MODEL:
        # A model's second call follows the traces of its first, and is about to use them.
        may_free = is_new or _since_freed.models.count(key) >= _FEWEST_MODELS
        is_full = len(_since_freed.models) >= _MOST_MODELS
        if may_free and (is_full or _has_grown() or _has_used_mappings(1 / 2)):
            _free_programs()
        _since_freed.models.append(key)
        _since_freed.traces_at_last_model = traces
    if traces != _since_freed.traces_at_last_check and _has_used_mappings(3 / 4):
        _free_programs()
    _since_freed.traces_at_last_check = traces
