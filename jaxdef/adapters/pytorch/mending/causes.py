"""Keeps track, during one forward pass, of what would cut or disturb the module's own gradient."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.pytorch.mending import places
from jaxdef.adapters.pytorch.mending.results import Finding, Kind
from jaxdef.adapters.pytorch.mending.tape import Step, storage_of


def _global_random_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


def _cut_at(kind: Kind, cause: str) -> Finding:
    return Finding(kind, f"the gradient is cut at {cause}{places.place()}")


class Causes:
    """The causes that have been seen. With `explain`, each also gets a finding with its place."""

    def __init__(self, explain: bool) -> None:
        self.explain = explain
        self.seen: list[str] = []
        """The kind of each, in order. A network in which none is seen is smooth."""
        self.findings: list[Finding] = []
        """Those that belong to no step, and hold whichever steps the scores depend on."""
        self.custom_backward = ""
        """The name and place of a backward pass that the user wrote, if there is one."""
        self._detached: dict[Any, Finding] = {}
        self._no_grad: Finding | None = None
        self._context: tuple[bool, str] = False, ""
        """Whether the innermost network was called in inference mode, and from what function."""

    def note(self, kind: Kind, what: str) -> None:
        """Note something that the module does, which is not a cut."""
        self.seen.append(kind)
        if self.explain:
            self.findings.append(Finding(kind, what + places.place()))

    def note_cut(self, step: Step, kind: Kind, cause: str) -> None:
        self.seen.append(kind)
        if self.explain:
            step.place = places.place()
            step.findings.append(_cut_at(kind, cause))

    def note_detached(self, tensor: Tensor, method: str) -> None:
        """Note a `detach`. It runs no step, so it is reported by the steps that read the tensor."""
        self.seen.append("detached")
        if self.explain:
            self._detached.setdefault(storage_of(tensor), _cut_at("detached", f"`{method}`"))

    def note_grad_mode(self, is_enabled: bool) -> None:
        """Note that the module switches autograd on or off."""
        if is_enabled or places.is_leaving_block():
            self._no_grad = None
        else:
            self.seen.append("detached")
            self._no_grad = _cut_at("detached", "`no_grad`") if self.explain else None

    def note_custom_backward(self, name: str) -> None:
        self.seen.append("custom-backward")
        self.custom_backward = name + places.place()

    def note_context(self, step: Step | None = None) -> None:
        """Note each way in which autograd is off now, and report it on the step that is running."""
        custom, is_inference = places.custom_function(), torch.is_inference_mode_enabled()
        is_checkpoint = "checkpoint" in custom.lower()
        if (is_inference, custom) != self._context:
            self.seen.append("custom-backward" if custom else "detached")
        if custom and not is_checkpoint and not self.custom_backward:
            self.custom_backward = f"the backward pass of `{custom}`{places.place()}"
        if step is None or not self.explain:
            return
        step.place = places.place()
        storages = [x.region.storage for x in step.inputs]
        step.findings += [self._detached[x] for x in storages if x in self._detached]
        if self._no_grad:
            step.findings.append(self._no_grad)
        if is_inference:
            step.findings.append(_cut_at("detached", "`inference_mode`"))
        if is_checkpoint:
            step.findings.append(_cut_at("detached", "a reentrant checkpoint"))

    @contextlib.contextmanager
    def inside_network(self) -> Iterator[set[str]]:
        """Yield a set that, when the block ends, holds the kinds of cause that arose inside it."""
        seen: set[str] = set()
        first, random_state, outer = len(self.seen), _global_random_state(), self._context
        self._context = torch.is_inference_mode_enabled(), places.custom_function()
        try:
            yield seen
        finally:
            self._context = outer
        seen.update(self.seen[first:])
        if _global_random_state() != random_state:
            seen.add("random")
