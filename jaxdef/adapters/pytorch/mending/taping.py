"""Runs a module as it was written, and lists on a tape each step that depends on the image.

Taping changes no value, and leaves the module's own autograd alone, so gradient steps inside
`forward` work as before. Their results count as constants.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from jaxdef.adapters.pytorch.bridge.batched_draws import draws_numbers
from jaxdef.adapters.pytorch.bridge.memory import is_out_of_memory
from jaxdef.adapters.pytorch.mending import places
from jaxdef.adapters.pytorch.mending.calls import NetworkCalls, Networks, is_like_images
from jaxdef.adapters.pytorch.mending.causes import Causes
from jaxdef.adapters.pytorch.mending.crossings import Crossings, link_with_query
from jaxdef.adapters.pytorch.mending.derivatives import Operation, operator_name
from jaxdef.adapters.pytorch.mending.listening import Listener
from jaxdef.adapters.pytorch.mending.submodules import intercepting, output_tensors, pull_back_call
from jaxdef.adapters.pytorch.mending.tape import (
    Gradients,
    Operand,
    Region,
    Step,
    Tape,
    Work,
    storage_of,
)
from jaxdef.adapters.pytorch.recording.recorder import tensors_in
from jaxdef.adapters.pytorch.recording.tracing import eager_execution

_EXITS = {"numpy", "tolist", "__array__", "__dlpack__"}
_DETACHES = {"detach", "detach_", ".data"}
_PYTHON_NUMBERS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
# After one of these, a tensor may depend on the image although the tape shows no link.
_LOSES_THE_IMAGE = {"inner-gradient", "left-pytorch"}


class Taping:
    """One forward pass of a module, and its tape.

    Args:
        networks: what is known of the module's networks, which this pass adds to.
        images: the module's input.
        explain: whether to note findings, with their places in the user's code.
        hard_steps: whether to mend every cut, or only those that switch autograd off.
    """

    def __init__(
        self, networks: Networks, images: Tensor, *, explain: bool = False, hard_steps: bool = True
    ) -> None:
        self.tape, self.causes, self._listener = Tape(images), Causes(explain), Listener()
        self.calls = NetworkCalls(
            networks, self.tape, self.causes, self._listener, _pull_back_smooth
        )
        self._networks, self._hard_steps = networks, hard_steps
        self._images, self._original = images, self.tape.read(images)
        self._crossings, self._libraries = Crossings(), places.LibraryWatcher()

    def run(self, forward: Callable[[Tensor], Tensor]) -> Tensor:
        """Tape `forward(images)`, and return its output. The last step reads that output."""
        with (
            eager_execution(),
            self._libraries,
            intercepting(self._networks.reachable, self._on_call),
            self._listener.listening(self._on_function, self._on_operator),
        ):
            outputs = forward(self._images)
        self.causes.note_context(self.tape.append(Step("output", [self.tape.read(outputs)], [])))
        self.calls.finish()
        return outputs

    def gradient(self, seeds: dict[Step, Gradients]) -> Tensor:
        """The images' gradient, given gradients for the inputs of some steps."""
        with torch.enable_grad():
            (found,) = self.tape.backward(seeds).get(self.tape.start, [None])
        return torch.zeros_like(self._images) if found is None else found

    def _on_function(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":  # An attribute is being read.
            name = f".{getattr(function.__self__, '__name__', '')}"
        if name in ("grad", "backward"):
            self.causes.note("inner-gradient", "it takes gradient steps")
            with self._listener.paused():
                return function(*arguments, **options)
        if name == "_set_grad_enabled":
            self.causes.note_grad_mode(arguments[0])
        elif name in _EXITS or name in _DETACHES or name == ".requires_grad":
            with self._listener.paused():
                if self.tape.is_live(arguments[0]):
                    self._on_live_method(name, arguments[0])
                return function(*arguments, **options)
        return function(*arguments, **options)

    def _on_live_method(self, name: str, tensor: Tensor) -> None:
        if name in _EXITS:
            self._leave(tensor)
        elif name in _DETACHES:
            self.causes.note_detached(tensor, name)
        elif places.is_called_by_user():
            # Code that reads `requires_grad` may register a hook, but only when it is attacked.
            self.causes.note_custom_backward("the backward pass that it sets up")

    def _leave(self, tensor: Tensor) -> None:
        step = self.tape.append(Step("exit", [self.tape.read(tensor)], []))
        self._crossings.leave(step.inputs[0])
        self.causes.note_cut(step, "left-pytorch", "a step outside PyTorch")
        if self.causes.explain:
            self._libraries.start()

    def _enter(self, tensor: Tensor, library: str) -> None:
        if self._hard_steps and (step := self._crossings.enter(tensor)):
            self.causes.note_cut(self.tape.append(step), "left-pytorch", library)

    def _on_operator(self, operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if draws_numbers(operator, arguments):
            self.causes.note("random", "it draws random numbers from PyTorch")
        name, is_codec = operator_name(operator), operator.namespace == "image"
        live = [x for x in tensors_in((arguments, options)) if self.tape.is_live(x)]
        reads_only_shape = name.endswith("_like") or name.startswith("new_")
        if not live or reads_only_shape:
            outputs = operator(*arguments, **options)
            if name == "lift_fresh":  # A tensor was made from an array or a list.
                self._enter(outputs, self._libraries.library())
            elif is_codec:
                for tensor in tensors_in(outputs):
                    self._enter(tensor, "torchvision's codec")
            return outputs
        if is_codec:
            for tensor in live:
                self._leave(tensor)
        elif name in _PYTHON_NUMBERS:
            self.causes.seen.append("branch")
        else:
            return self._run_live(operator, arguments, options)
        return operator(*arguments, **options)

    def _run_live(self, operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Run an operator that reads the image, and tape it unless it only makes a view."""
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        saved = tree_map(self.tape.saved, (arguments, options)) if writes else None
        outputs = operator(*arguments, **options)
        results = [x for x in tensors_in(outputs) if storage_of(x) is not None]
        read = {storage_of(x) for x in tensors_in(arguments)}
        if not results or (not writes and all(storage_of(x) in read for x in results)):
            self.causes.note_context()
            return outputs

        saved_arguments, saved_options = saved or tree_map(self.tape.saved, (arguments, options))
        if saved_options.pop("out", None) is not None:
            operator = _without_out(operator)
        operation = Operation(operator, saved_arguments, saved_options)
        step = Step(operation.name, operation.operands, [*map(Region.of, results)])
        step.constants = [x for x in saved_arguments if isinstance(x, Tensor)]
        step.work = operation.work(results)
        cut = operation.cut(results[0])
        if cut:
            self.causes.note_cut(step, *cut)
        if self._hard_steps or not cut:
            step.pull_back = operation.pull_back
        if self._hard_steps and operation.reads_codebook(results[0]):
            link_with_query(step, results[0])
        self.causes.note_context(self.tape.append(step))
        return outputs

    def _on_call(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, options: Any
    ) -> Any:
        if self._listener.is_paused:
            return forward(*arguments, **options)
        if self._hard_steps and _LOSES_THE_IMAGE.intersection(self.causes.seen):
            with self._listener.paused():
                for tensor in tensors_in(arguments[:1]):
                    self._link_reconstruction(tensor)
        return self.calls.run(module, forward, arguments, options)

    def _link_reconstruction(self, tensor: Tensor) -> None:
        """Link a network's input with the image, if it was rebuilt where the tape cannot follow.

        A generator's output is such an input, when gradient steps have made it resemble the image.
        """
        if self.tape.is_live(tensor) or not is_like_images(tensor, self._images.shape[1:]):
            return
        crossings = Crossings()
        crossings.leave(self._original)
        step = crossings.enter(tensor) or Step("crossing", [self._original], [Region.of(tensor)])
        self.causes.note_cut(self.tape.append(step), "rebuilt", "an image that is rebuilt")


def _without_out(operator: Any) -> Any:
    """The overload that returns its result, for one that writes it to `out`."""
    packet = operator.overloadpacket
    return getattr(packet, "Tensor", None) or getattr(packet, "default", operator)


def _pull_back_smooth(
    forward: Callable[..., Any],
    given: Any,
    operands: list[Operand],
    work: Work,
    cotangents: Gradients,
) -> Gradients:
    """Differentiate a smooth network's call by autograd, or on a tape if autograd refuses.

    It does refuse a network that overwrites values that the backward pass needs.
    """
    try:
        return pull_back_call(forward, given, operands, work, cotangents)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
    arguments, options = given
    if len(operands) > 1 or not arguments or arguments[0] is not operands[0]:
        return []
    taping = Taping(Networks([]), operands[0].value.clone())
    with torch.no_grad():
        taping.run(lambda x: output_tensors(forward(x, *arguments[1:], **options))[0])
    return [taping.gradient({taping.tape.steps[-1]: cotangents[:1]})]
