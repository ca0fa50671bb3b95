"""Says what watching a module showed, in sentences for the report."""

import torch
from torch import Tensor

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.calling import evaluating, submodules
from jaxdef.adapters.pytorch.mending.results import Finding
from jaxdef.adapters.pytorch.mending.scores import SATURATIONS
from jaxdef.adapters.pytorch.mending.tape import Step
from jaxdef.adapters.pytorch.mending.watching import Pass, Watched

# The step of a finite difference, and the relative error beyond which a backward pass is wrong.
_STEP, _WRONG = 1e-3, 0.3
# A loop of this many calls is worth reporting even if nothing cuts its gradient.
_LONG_LOOP = 4
_DECISION_NAMES = {"exit": "a step outside PyTorch", "crossing": "a step outside PyTorch"}


def _misleading_backward(bridge: Bridge, first: Pass) -> list[Finding]:
    """Compare a custom backward pass with finite differences, along the tape's gradient."""
    hooked = [x for x in submodules(bridge.module) if x._backward_hooks or x._backward_pre_hooks]
    custom = (
        f"a backward hook on {hooked[0]._get_name()}"
        if hooked
        else first.taping.causes.custom_backward
    )
    if not custom:
        return []
    outputs = first.outputs
    weights = (
        torch.nn.functional.one_hot(outputs.argmax(1), outputs.shape[1]) - 1 / outputs.shape[1]
    )

    def total(images: Tensor) -> Tensor:
        with evaluating(bridge.module, 0):
            return (bridge.logits(images, channels_last=False) * weights).sum()

    with evaluating(bridge.module, 0):
        last = first.taping.tape.steps[-1]
        direction = first.taping.gradient({last: [weights.reshape(last.inputs[0].value.shape)]})
    step = _STEP * direction.sign().to(first.images)
    with torch.no_grad():
        expected = (total(first.images + step) - total(first.images - step)) / 2
    try:
        images = first.images.clone().requires_grad_()
        found = (torch.autograd.grad(total(images), images)[0] * step).sum()
    except RuntimeError:
        found = torch.zeros(())
    # Where the forward pass is flat, a custom backward pass is the user's own surrogate.
    if expected == 0 or (found - expected).abs() <= _WRONG * expected.abs():
        return []
    sentence = f"{custom} disagrees with finite differences"
    return [Finding("custom-backward", sentence)]


def _cuts(first: Pass) -> list[Finding]:
    """The cuts between the image and the output."""
    path = first.path()
    found = [finding for step in path for finding in step.findings]
    if first.taping.tape.start not in path:  # Say where the image was last seen.
        found += [
            x for step in first.taping.tape.steps if step.name == "exit" for x in step.findings
        ]
        if not found and first.taping.calls.classifiers:  # Such as features kept in an attribute.
            sentence = "the scores do not come from the output of the network that it calls"
            found.append(Finding("decision", sentence))
    decision = first.scores.steps[-1]
    if first.is_behind_decision and decision.name not in SATURATIONS:
        name = _DECISION_NAMES.get(decision.name, f"`{decision.name}`")
        found.append(Finding("decision", f"the scores pass through {name}{decision.place}"))
    # Detaching and rounding to bytes are only part of the way out to a library.
    if any(x.kind == "left-pytorch" for x in found):
        last_trip = max((i for i, step in enumerate(path) if step.name == "crossing"), default=-1)
        on_the_way = {x for step in path[: last_trip + 1] for x in step.findings}
        found = [x for x in found if x.kind == "left-pytorch" or x not in on_the_way]
    return found


def _purifier_calls(first: Pass) -> list[Step]:
    """The calls of networks that turn images into images, on the way to the scores."""
    return [
        step
        for step in first.path()
        if step.module is not None and step.module._modules and step.results
        if step.results[0].shape == step.inputs[0].region.shape == tuple(first.images.shape)
    ]


def _networks(watched: Watched) -> list[Finding]:
    """An ensemble's members, and networks that turn images into images."""
    first, found = watched.passes[0], []
    members = {call.step.module for each in watched.passes for call in each.final_calls()}
    if len(members) > 1:
        found.append(Finding("ensemble", f"it combines {len(members)} networks"))
    purifiers = _purifier_calls(first)
    if purifiers and members:
        module = purifiers[0].module
        assert module is not None
        count = sum(step.module is module for step in purifiers)
        times = f" {count} times" if count > 1 else ""
        sentence = f"it passes the image{times} through {module._get_name()}{purifiers[0].place}"
        found.append(Finding("purifier", sentence))
    return found


def findings_of(bridge: Bridge, watched: Watched) -> tuple[Finding, ...]:
    """One finding for each cause, at the first place where it was seen. Empty if it is healthy."""
    first = watched.passes[0]
    # Behind another cut, the module's own gradient says nothing about a custom backward pass.
    found = [*(_cuts(first) or _misleading_backward(bridge, first)), *first.taping.causes.findings]
    found += [Finding("random", f"it draws random numbers from {x}") for x in first.sources]
    if not found and len(_purifier_calls(first)) < _LONG_LOOP:
        return ()
    by_cause: dict[str, Finding] = {}
    for finding in (*found, *_networks(watched)):
        by_cause.setdefault(finding.sentence.partition(" in `")[0], finding)
    return tuple(by_cause.values())
