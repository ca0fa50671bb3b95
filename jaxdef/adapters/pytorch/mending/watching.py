"""Tapes a module on a few images, and decides which scores a search should climb."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.calling import evaluating, to_torch
from jaxdef.adapters.pytorch.mending.calls import Call, Networks
from jaxdef.adapters.pytorch.mending.scores import (
    Scores,
    behind_decisions,
    has_smooth_path,
    own_output,
)
from jaxdef.adapters.pytorch.mending.submodules import networks_in
from jaxdef.adapters.pytorch.mending.tape import Step, total_work, upstream
from jaxdef.adapters.pytorch.mending.taping import Taping
from jaxdef.adapters.pytorch.python_state import generator_state, generators_of

# The most extra passes that look for the members of an ensemble that picks one at random.
_MOST_REPEATS = 16


class Pass(NamedTuple):
    """One taped forward pass."""

    images: Tensor
    taping: Taping
    scores: Scores
    """What a search should climb."""
    sources: list[str]
    """The libraries, other than PyTorch, from whose generators it drew."""

    @property
    def outputs(self) -> Tensor:
        return own_output(self.taping.tape).values().reshape(len(self.images), -1)

    @property
    def is_behind_decision(self) -> bool:
        return self.scores.steps != self.taping.tape.steps[-1:]

    @property
    def draws(self) -> bool:
        return bool(self.sources) or any(x.kind == "random" for x in self.taping.causes.findings)

    def path(self) -> list[Step]:
        """The steps on which the scores depend, in order."""
        reached = upstream(self.scores.steps)
        return [step for step in self.taping.tape.steps if step in reached]

    def final_calls(self) -> list[Call]:
        """The calls of classifiers whose outputs lead to the scores with no classifier between."""
        calls = {call.step: call for call in self.taping.calls.classifiers}
        reached = upstream(self.scores.steps, lambda step: step in calls)
        return [call for step, call in calls.items() if step in reached]


class Watched(NamedTuple):
    """What a few forward passes showed."""

    networks: Networks
    passes: list[Pass]
    one_at_a_time: bool
    """Whether the rows of its scores can be told apart only if it is given one image."""


@contextlib.contextmanager
def _restoring(generators: list[Any]) -> Iterator[None]:
    """Put the module's own generators back as they were when the block ends."""
    with contextlib.ExitStack() as stack:
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
            elif isinstance(generator, np.random.RandomState | torch.Generator):
                stack.callback(generator.set_state, generator.get_state())  # type: ignore[arg-type]
            elif not isinstance(generator, random.SystemRandom):
                stack.callback(generator.setstate, generator.getstate())
        yield


def _states(generators: list[Any]) -> list[tuple[str, Any]]:
    """The state of each generator outside PyTorch, with its library's name."""
    own = [
        ("Python" if isinstance(x, random.Random) else "NumPy", generator_state(x))
        for x in generators
        if not isinstance(x, torch.Generator)
    ]
    return [("Python", random.getstate()), ("NumPy", generator_state(np.random)), *own]


def _chosen_scores(taping: Taping, images: int) -> Scores:
    """The scores behind the output, unless the output is smooth itself and disagrees with them."""
    own, behind = own_output(taping.tape), behind_decisions(taping.tape, images)
    if behind is None:
        return own
    if not has_smooth_path(taping.tape, behind):
        return behind
    if images > 1 and not behind.has_row_for_each(images):
        return own
    labels = own.values().reshape(images, -1).argmax(1)
    return behind if torch.equal(behind.values().argmax(1), labels) else own


def watch(bridge: Bridge, images: np.ndarray) -> Watched:
    """Tape the module as the judge calls it. Call it on the worker thread."""
    module = bridge.module
    networks, generators = Networks(networks_in(module)), generators_of(module)

    def run(batch: np.ndarray, seed: int) -> Pass:
        with evaluating(module, seed) as like, _restoring(generators), torch.no_grad():
            inputs, before = to_torch(batch, like).contiguous(), _states(generators)
            taping = Taping(networks, inputs.clone(), explain=True)
            taping.run(lambda x: bridge.logits(x, channels_last=False))
            sources = dict.fromkeys(
                name
                for (name, a), (_, b) in zip(before, _states(generators), strict=True)
                if a != b
            )
            return Pass(inputs, taping, _chosen_scores(taping, len(batch)), list(sources))

    def has_uncalled_network(passes: list[Pass]) -> bool:
        called = {step.module for each in passes for step in each.taping.tape.steps}
        return any(
            x not in networks.smooth and x not in called and x._modules and _is_callable(x)
            for x in networks.reachable
        )

    first = run(images, 0)
    one_at_a_time = any(len(call.output) != len(images) for call in first.final_calls()) or (
        first.is_behind_decision and not first.scores.has_row_for_each(len(images))
    )
    passes = [run(x[None], seed) for seed, x in enumerate(images)] if one_at_a_time else [first]
    if first.draws and _is_mostly_classifier(first):
        for seed in range(len(images), len(images) + _MOST_REPEATS):
            if not has_uncalled_network(passes):
                break
            passes.append(run(images[:1] if one_at_a_time else images, seed))
    return Watched(networks, passes, one_at_a_time)


def _is_mostly_classifier(each: Pass) -> bool:
    """Whether the final networks do most of the work, so that another pass is cheap."""
    final = sum(call.work.flops for call in each.final_calls())
    return total_work(each.taping.tape.steps).flops < 2 * final


def _is_callable(module: torch.nn.Module) -> bool:
    """Whether it has a forward pass, which a container such as `ModuleList` has not."""
    return type(module).forward is not torch.nn.Module.forward
