"""Makes one step of each call of a smooth network, and lists the calls of classifiers.

A network is smooth if nothing in it cuts the gradient or draws random numbers. Its first call is
taped operator by operator, to find that out. Later calls run at full speed.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from jaxdef.adapters.pytorch.bridge.calling import submodules
from jaxdef.adapters.pytorch.mending.causes import Causes
from jaxdef.adapters.pytorch.mending.listening import Listener
from jaxdef.adapters.pytorch.mending.submodules import MOST_VALUES, FixedCall, output_tensors
from jaxdef.adapters.pytorch.mending.tape import (
    Gradients,
    Operand,
    Region,
    Step,
    Tape,
    Work,
    storage_of,
    total_work,
)
from jaxdef.adapters.pytorch.recording.recorder import tensors_in

# What the compiler can record. Anything else that is seen in a network keeps it in PyTorch.
_COMPILABLE = {"detached", "hard-step", "hooked"}


class Networks:
    """What is known of the networks inside one module. It grows as the module is taped."""

    def __init__(self, reachable: list[nn.Module]) -> None:
        self.reachable = reachable
        self.smooth: dict[nn.Module, Work] = {}
        """The smooth ones, each with the work that it does for one input value."""


class Call(NamedTuple):
    """A call of a network that could be compiled, from something like images to rows."""

    step: Step
    given: Tensor
    output: Tensor
    position: int
    """Of that output among the step's results."""
    work: Work
    alone: nn.Module
    """The network as a function from `given` to `output`."""


def is_like_images(tensor: Tensor, image_shape: tuple[int, ...]) -> bool:
    """Whether it may be the images in another form, and not a hidden layer's features."""
    if not tensor.is_floating_point():
        return False
    if tensor.ndim == 4 and len(image_shape) == 3:
        return tensor.shape[1] <= 4 or tensor.shape[2:] == image_shape[1:]
    return tensor.shape[1:] == (math.prod(image_shape),)


class NetworkCalls:
    """Tapes the calls of networks in one forward pass.

    `pull_back` differentiates a smooth network's call, and has the arguments of `pull_back_call`.
    """

    def __init__(
        self,
        networks: Networks,
        tape: Tape,
        causes: Causes,
        listener: Listener,
        pull_back: Callable[..., Gradients],
    ) -> None:
        self.classifiers: list[Call] = []
        self._networks, self._tape, self._causes = networks, tape, causes
        self._listener, self._pull_back = listener, pull_back
        self._hooked: list[tuple[nn.Module, set[Step], Work]] = []
        """The calls of networks that are smooth unless a hook lets a hidden layer's output out."""

    def run(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, options: Any
    ) -> Any:
        """Call a network, and return its output."""
        tape, paused = self._tape, self._listener.paused
        with paused():
            given = tree_map(tape.saved, (arguments, options))
            operands = [x for x in (*given[0], *given[1].values()) if isinstance(x, Operand)]
            count = sum(map(tape.is_live, tensors_in((arguments, options))))
        if not operands or len(operands) != count:
            return forward(*arguments, **options)

        first_inner = len(self.classifiers)
        if module in self._networks.smooth:
            with paused():
                output = forward(*arguments, **options)
            seen, work = set[str](), self._networks.smooth[module].times(operands[0].size)
        else:
            call = functools.partial(forward, *arguments, **options)
            output, seen, work = self._run_in_detail(module, call, operands[0])

        with paused():
            results = [x for x in output_tensors(output) if storage_of(x) is not None]
            regions = [*map(Region.of, results)]
            if not seen:
                pull_back = functools.partial(self._pull_back, forward, given, operands, work)
                step = Step("call", operands, regions, pull_back, work=work)
                del self.classifiers[first_inner:]
            elif seen <= _COMPILABLE and not self.classifiers[first_inner:]:
                # Its steps stay on the tape. This one, the identity, only marks its output.
                step = Step("call", [*map(tape.read, results)], regions, list)
            else:
                return output
            step.module = module
            self._causes.note_context(tape.append(step))
            self._note_classifier(step, given, results, work)
        return output

    def _run_in_detail(
        self, module: nn.Module, call: Callable[[], Any], first: Operand
    ) -> tuple[Any, set[str], Work]:
        """Tape each of a network's steps, and drop them again if it proves smooth.

        Returns its output, the kinds of cause that were seen in it, and its work.
        """
        first_step = len(self._tape.steps)
        with self._causes.inside_network() as seen:
            output = call()
        for part in submodules(module):
            if part._backward_hooks or part._backward_pre_hooks:
                seen.add("custom-backward")
            elif (part._forward_hooks or part._forward_pre_hooks) and part is not module:
                seen.add("hooked")
        steps = self._tape.steps[first_step:]
        work = total_work(steps)
        if work.values > MOST_VALUES * max(first.region.shape[:1], default=1):
            seen.add("too large")  # Its parts are then differentiated one at a time.
        if not seen:
            self._tape.truncate(first_step)
            self._networks.smooth[module] = work.times(1 / first.size)
        elif seen == {"hooked"}:
            self._hooked.append((module, set(steps), work.times(1 / first.size)))
        return output, seen, work

    def _note_classifier(self, step: Step, given: Any, results: list[Tensor], work: Work) -> None:
        """List the call if it turned images into rows, and read no other tensor."""
        arguments, options = given
        values: list[Any] = [*arguments, *options.values()]
        first, others = values[0], values[1:]
        if not isinstance(first, Operand) or [*tensors_in(others)] or step.module is None:
            return
        widths = {i: x.shape[1] for i, x in enumerate(results) if x.ndim == 2 and x.shape[1] > 1}
        if not widths or not is_like_images(first.value, self._tape.start.results[0].shape[1:]):
            return
        position = min(widths, key=widths.__getitem__)  # Logits are narrower than features.
        output = results[position].detach().clone()
        if len(output) == len(first.value):
            alone = FixedCall(step.module, arguments, options, position)
            self.classifiers.append(Call(step, first.value, output, position, work, alone))

    def finish(self) -> None:
        """Count a network with hooks as smooth from now on, if only its output was read."""
        if not self._hooked:
            return
        readers = collections.defaultdict(list)
        for step in self._tape.steps:
            for source in (x.sources[-1] for x in step.inputs if x.sources):
                readers[source].append(step)
        leaky = {
            module
            for module, steps, _ in self._hooked
            for step in steps
            if any(x not in steps and x.module is not module for x in readers[step])
        }
        self._networks.smooth |= {x: work for x, _, work in self._hooked if x not in leaky}
