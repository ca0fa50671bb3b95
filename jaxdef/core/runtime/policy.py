"""The settings that differ between a CPU and an accelerator, in one table.

Code asks `policy()` and not the backend, so that tests can run an accelerator's code paths on a
CPU. A *lane* is a row of the batch that the engine attacks, and a *call* is one run of its compiled
loop, after which the host gives finished lanes new images.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from jaxdef.core.errors import InputError
from jaxdef.core.runtime.backend import on_cpu


@dataclasses.dataclass(frozen=True)
class Policy:
    """How work is laid out on one kind of hardware."""

    stacks_members: bool
    """Run an ensemble's members of one shape under `vmap`, and not in turn."""
    probes_at_once: int
    """The most points that a query attack may ask about in one step, for one image."""
    most_lanes: int
    """The most lanes on each device."""
    lane_groups: int
    """The most groups of a small model's lanes that step side by side, each on its own core."""
    most_values: int
    """The most pixel values in a device's lanes: what fits a CPU's cache, or fills a GPU."""
    sizes_by_memory: bool
    """Fit the default batch to the compiled program's memory, and halve it on running out."""
    flops_per_call: float
    """The most work in one call: a few seconds' worth, so that Ctrl-C and saving get a turn."""
    min_steps_per_call: int
    """A costly model gets fewer lanes until a call has room for this many steps."""
    loops_over_convolutions: bool
    """Whether XLA's gradient of a convolution is fast inside a loop. On a CPU it is not."""
    finished_share: float
    """A call returns once this share of a device's busy lanes has finished, and at least one."""
    flops_between_refills: float
    """Until a call has done this much work, finished lanes wait, since a refill would cost more."""
    queues_on_device: bool
    """Keep the waiting images on the device, and fetch only finished rows."""
    idle_flops: float
    """Move to fewer lanes after this much work on idle ones, about the cost of compiling again."""
    hosted_flops: float
    """What one lane's step is taken to cost outside JAX, where it cannot be counted."""
    tunes_kernels: bool
    """Whether XLA times its kernels for each new number of lanes. Searches then share a few."""
    overhead_flops: float
    """What a step costs however few its lanes are, as the work that could be done in that time."""
    rounded_speed: float
    """How many times quicker a step is taken to be in TF32 or bfloat16, to choose its lanes."""
    narrows_a_mesh: bool
    """Whether to move to fewer lanes when they are spread over several devices too."""
    memory_limit: int | None = None
    """In bytes, for each device. By default, what the device reports."""


CPU = Policy(
    stacks_members=False,
    probes_at_once=1,
    most_lanes=32,
    lane_groups=4,
    most_values=1 << 21,
    sizes_by_memory=False,
    flops_per_call=2e12,
    min_steps_per_call=10,
    loops_over_convolutions=False,
    finished_share=0,
    flops_between_refills=1e9,
    queues_on_device=False,
    idle_flops=7e11,
    hosted_flops=1e9,
    tunes_kernels=False,
    overhead_flops=0,
    rounded_speed=1,
    narrows_a_mesh=False,
)
# Set on an NVIDIA H100, which does about 2e13 operations a second in float32.
ACCELERATOR = Policy(
    stacks_members=True,
    probes_at_once=64,
    most_lanes=256,
    lane_groups=1,
    most_values=1 << 25,
    sizes_by_memory=True,
    flops_per_call=1e14,
    min_steps_per_call=0,
    loops_over_convolutions=True,
    finished_share=1 / 8,
    flops_between_refills=0,
    queues_on_device=True,
    idle_flops=5e13,
    hosted_flops=1e10,
    tunes_kernels=True,
    overhead_flops=2e10,
    rounded_speed=6,
    narrows_a_mesh=True,
)

_chosen: list[Policy] = []
_caps: list[int] = []


def policy() -> Policy:
    """The policy of the innermost `using` block, or else the backend's own."""
    if _chosen:
        return _chosen[-1]
    return CPU if on_cpu() else ACCELERATOR


@contextlib.contextmanager
def using(chosen: Policy) -> Iterator[None]:
    """Use another policy in the block. JAX's caches are cleared, since traces depend on it."""
    _chosen.append(chosen)
    jax.clear_caches()
    try:
        yield
    finally:
        _chosen.pop()
        jax.clear_caches()


@contextlib.contextmanager
def capping_batches(most: int | None) -> Iterator[None]:
    """Searches and predictions with no `batch_size` of their own take at most `most` images."""
    if most is not None and most < 1:
        raise InputError(f"the batch size is {most}; it must be at least 1")
    before = len(_caps)
    if most is not None:
        _caps.append(most)
    try:
        yield
    finally:
        del _caps[before:]


def capped(width: int) -> int:
    """A default batch size, lowered to the limit of any open `capping_batches` block."""
    return min([width, *_caps])
