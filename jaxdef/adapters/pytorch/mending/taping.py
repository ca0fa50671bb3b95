"""Runs a module as it was written, and lists on a tape each step that depends on the image.

Two of PyTorch's modes do the listening. One sees the ATen operators. The other sees the Python
functions that run none, such as `.numpy()`. Neither changes a value or the module's own autograd,
so gradient steps inside `forward` work as before. Their results count as constants.
"""

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from jaxdef.adapters.pytorch.bridge.batched_draws import draws_numbers
from jaxdef.adapters.pytorch.bridge.calling import submodules
from jaxdef.adapters.pytorch.bridge.memory import is_out_of_memory
from jaxdef.adapters.pytorch.mending import places
from jaxdef.adapters.pytorch.mending.crossings import Crossings, link_with_query
from jaxdef.adapters.pytorch.mending.derivatives import CASTS, ROUNDINGS, Operation, operator_name
from jaxdef.adapters.pytorch.mending.results import Finding, Kind
from jaxdef.adapters.pytorch.mending.submodules import (
    MOST_VALUES,
    FixedCall,
    intercepting,
    output_tensors,
    pull_back_call,
)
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
from jaxdef.adapters.pytorch.recording.tracing import eager_execution

_EXITS = {"numpy", "tolist", "__array__", "__dlpack__"}
_PYTHON_NUMBERS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
# A constant with more values than this is not copied, on the view that it will not be overwritten.
_MOST_COPIED = 1 << 20
# What the compiler can record. Anything else that is seen in a network keeps it in PyTorch.
_COMPILABLE = {"detached", "hard-step", "hooked"}
# After one of these, a tensor may depend on the image although the tape shows no link.
_LOSES_THE_IMAGE = {"inner-gradient", "left-pytorch"}


class Networks:
    """What is known of the networks inside one module. It grows as the module is taped."""

    def __init__(self, paths: dict[nn.Module, str]) -> None:
        self.paths = paths
        self.smooth: dict[nn.Module, Work] = {}
        """Those with no cut inside, each with the work that it does for one input value."""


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


class _Operators(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports `torch._dynamo`, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handle(operator, arguments, options or {})


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return self._handle(function, arguments, options or {})


def _global_random_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


def _cut_at(kind: Kind, cause: str) -> Finding:
    return Finding(kind, f"the gradient is cut at {cause}{places.place()}")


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
        self.tape = Tape(images)
        self._original = self.tape.read(images)
        self.calls: list[Call] = []
        self.findings: list[Finding] = []
        """Those that hold whichever steps the scores depend on."""
        self.custom_backward = ""
        """The name and place of a backward pass that the user wrote, if there is one."""
        self._networks, self._images = networks, images
        self._explain, self._hard_steps = explain, hard_steps
        self._crossings, self._libraries = Crossings(), places.LibraryWatcher()
        self._seen: list[str] = []
        """The kind of everything seen so far that keeps a network from being smooth."""
        self._detached: dict[Any, Finding] = {}
        self._no_grad: Finding | None = None
        self._hooked: list[tuple[nn.Module, set[Step], Work]] = []
        """The calls of networks that are smooth unless a hook lets a hidden layer's output out."""
        self._exit_place = ""
        self._context: tuple[bool, str] = False, ""
        """Whether the innermost network was called in inference mode, and from what function."""
        self._is_paused = False

    def run(self, forward: Callable[[Tensor], Tensor]) -> Tensor:
        """Tape `forward(images)`, and return its output. The last step reads that output."""
        with (
            eager_execution(),
            self._libraries,
            intercepting(self._networks.paths, self._on_call),
            _Functions(self._on_function),
            _Operators(self._on_operator),
        ):
            outputs = forward(self._images)
        self.tape.append(self._noted(Step("output", [self.tape.read(outputs)], [])))
        self._settle_hooked()
        return outputs

    def _settle_hooked(self) -> None:
        """Count a network with hooks as smooth from now on, if only its output was read."""
        readers = collections.defaultdict(list)
        for step in self.tape.steps if self._hooked else ():
            for source in (x.sources[-1] for x in step.inputs if x.sources):
                readers[source].append(step)
        leaky = {
            module
            for module, steps, _ in self._hooked
            for step in steps
            if any(x not in steps and x.module is not module for x in readers[step])
        }
        self._networks.smooth |= {x: work for x, _, work in self._hooked if x not in leaky}

    def gradient(self, seeds: dict[Step, Gradients]) -> Tensor:
        """The images' gradient, given gradients for the inputs of some steps."""
        with torch.enable_grad():
            (found,) = self.tape.backward(seeds).get(self.tape.start, [None])
        return torch.zeros_like(self._images) if found is None else found

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        finally:
            self._is_paused = was_paused

    def _find(self, kind: Kind, what: str) -> None:
        self._seen.append(kind)
        if self._explain:
            self.findings.append(Finding(kind, what + places.place()))

    def _check_context(self) -> bool:
        """Note inference mode or an `autograd.Function`. Returns whether that is a checkpoint."""
        custom = places.custom_function()
        is_checkpoint = "checkpoint" in custom.lower()
        if (torch.is_inference_mode_enabled(), custom) != self._context:
            self._seen.append("custom-backward" if custom else "detached")
        if custom and not is_checkpoint and not self.custom_backward:
            self.custom_backward = f"the backward pass of `{custom}`{places.place()}"
        return is_checkpoint

    def _noted(self, step: Step) -> Step:
        """The step, with a finding for each way in which autograd is off while it runs."""
        is_checkpoint = self._check_context()
        if not self._explain:
            return step
        step.place = places.place()
        storages = [x.region.storage for x in step.inputs]
        step.findings += [self._detached[x] for x in storages if x in self._detached]
        if self._no_grad:
            step.findings.append(self._no_grad)
        if torch.is_inference_mode_enabled():
            step.findings.append(_cut_at("detached", "`inference_mode`"))
        if is_checkpoint:
            step.findings.append(_cut_at("detached", "a reentrant checkpoint"))
        return step

    def _leave(self, tensor: Tensor) -> None:
        self._seen.append("left-pytorch")
        step = self.tape.append(Step("exit", [self.tape.read(tensor)], []))
        self._crossings.leave(step.inputs[0])
        if self._explain:
            step.place = self._exit_place = places.place()
            self._libraries.start()
            step.findings.append(_cut_at("left-pytorch", "a step outside PyTorch"))

    def _enter(self, tensor: Tensor, library: str = "") -> None:
        step = self._crossings.enter(tensor) if self._hard_steps else None
        if step is None:
            return
        self.tape.append(step)
        if self._explain:
            step.place = places.place() or self._exit_place
            where = (library or self._libraries.library()) + step.place
            step.findings.append(Finding("left-pytorch", f"the gradient is cut at {where}"))

    def _on_function(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = f".{getattr(function.__self__, '__name__', '')}"
        if name in ("grad", "backward"):
            self._find("inner-gradient", "it takes gradient steps")
            with self._paused():
                return function(*arguments, **options)
        if name == "_set_grad_enabled":
            if places.is_leaving_block() or arguments[0]:
                self._no_grad = None
            else:
                self._seen.append("detached")
                self._no_grad = _cut_at("detached", "`no_grad`") if self._explain else None
        elif name in _EXITS or name in ("detach", "detach_", ".data", ".requires_grad"):
            with self._paused():
                if self.tape.is_live(arguments[0]):
                    self._on_live_method(name, arguments[0])
                return function(*arguments, **options)
        return function(*arguments, **options)

    def _on_live_method(self, name: str, tensor: Tensor) -> None:
        if name in _EXITS:
            self._leave(tensor)
        elif name == ".requires_grad":
            # It may go on to register a hook, but only when it is attacked.
            if places.is_called_by_user():
                self._seen.append("custom-backward")
                self.custom_backward = f"the backward pass that it sets up{places.place()}"
        else:
            self._seen.append("detached")
            if self._explain:
                self._detached.setdefault(storage_of(tensor), _cut_at("detached", f"`{name}`"))

    def _saved(self, item: Any) -> Any:
        """An argument as the backward pass needs it."""
        if not isinstance(item, Tensor):
            return item
        if self.tape.is_live(item):
            return self.tape.read(item)
        is_fixed = isinstance(item, nn.Parameter) or item.numel() > _MOST_COPIED
        return item.detach() if is_fixed else item.detach().clone()

    def _on_operator(self, operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
        name, given = operator_name(operator), list(tensors_in((arguments, options)))
        if draws_numbers(operator, arguments):
            self._find("random", "it draws random numbers from PyTorch")
        live = [x for x in given if self.tape.is_live(x)]
        reads_only_shape = name.endswith("_like") or name.startswith("new_")
        if not live or reads_only_shape:
            outputs = operator(*arguments, **options)
            if name == "lift_fresh":  # A tensor was made from an array or a list.
                self._enter(outputs)
            elif operator.namespace == "image":
                for tensor in tensors_in(outputs):
                    self._enter(tensor, "torchvision's codec")
            return outputs
        if operator.namespace == "image":
            for tensor in live:
                self._leave(tensor)
            return operator(*arguments, **options)
        if name in _PYTHON_NUMBERS:
            self._seen.append("branch")
            return operator(*arguments, **options)
        return self._run_live(operator, arguments, options, live)

    def _run_live(
        self, operator: Any, arguments: Any, options: dict[str, Any], live: list[Tensor]
    ) -> Any:
        """Run an operator that reads the image, and tape it unless it only makes a view."""
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        saved = tree_map(self._saved, (arguments, options)) if writes else None
        outputs = operator(*arguments, **options)
        results = [x for x in tensors_in(outputs) if storage_of(x) is not None]
        read = {storage_of(x) for x in tensors_in(arguments)}
        if not results or (not writes and all(storage_of(x) in read for x in results)):
            self._check_context()
            return outputs
        saved_arguments, saved_options = saved or tree_map(self._saved, (arguments, options))
        saved_options.pop("out", None)
        if "out" in options:
            operator = operator.overloadpacket.default
        operation = Operation(operator, saved_arguments, saved_options)
        step = Step(operation.name, operation.operands, [*map(Region.of, results)])
        step.constants = [x for x in saved_arguments if isinstance(x, Tensor)]
        step.work = operation.work(results)
        cut = self._cut_in(operator, operation, live[0], results[0], options)
        if cut:
            self._seen.append(cut[0])
            if self._explain:
                step.findings.append(_cut_at(*cut))
        if self._hard_steps or not cut:
            step.pull_back = operation.pull_back
        if self._hard_steps and operation.reads_codebook(results[0]):
            link_with_query(step, results[0])
        self.tape.append(self._noted(step))
        return outputs

    def _cut_in(
        self, operator: Any, operation: Operation, first: Tensor, result: Tensor, options: Any
    ) -> tuple[Kind, str] | None:
        """The kind and the name of the cut that this operator makes, if it makes one."""
        if operator.namespace == "quantized" or result.is_quantized:
            return "quantised", "quantised layers"
        if operation.name in ROUNDINGS or options.get("rounding_mode"):
            return "hard-step", f"`{operation.name}`"
        is_cast = operation.name in CASTS and first.is_floating_point()
        if is_cast and not (result.is_floating_point() or result.is_complex()):
            return "hard-step", f"a cast to {str(result.dtype).removeprefix('torch.')}"
        if operation.reads_codebook(result):
            return "hard-step", "a look-up in a codebook"
        if result.dtype != torch.bool and operation.makes_number_of_comparison():
            return "hard-step", "a comparison"
        return None

    def _on_call(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, options: Any
    ) -> Any:
        """Run a network. If it is smooth, the whole call becomes one step."""
        if self._is_paused:
            return forward(*arguments, **options)
        with self._paused():
            if _LOSES_THE_IMAGE.intersection(self._seen):
                for tensor in tensors_in(arguments[:1]):
                    self._link_reconstruction(tensor)
            given = tree_map(self._saved, (arguments, options))
            operands = [x for x in (*given[0], *given[1].values()) if isinstance(x, Operand)]
            count = sum(map(self.tape.is_live, tensors_in((arguments, options))))
        if not operands or len(operands) != count:
            return forward(*arguments, **options)

        size, first_call = max(operands[0].value.numel(), 1), len(self.calls)
        if module in self._networks.smooth:
            with self._paused():
                output = forward(*arguments, **options)
            seen, work = set[str](), self._networks.smooth[module].times(size)
        else:
            output, seen, steps = self._run_in_detail(module, forward, arguments, options)
            work = total_work(steps)
            if work.values > MOST_VALUES * max(operands[0].region.shape[:1], default=1):
                seen.add("too large")  # Its parts are differentiated one at a time.
            if not seen:
                self.tape.truncate(len(self.tape.steps) - len(steps))
                self._networks.smooth[module] = work.times(1 / size)
            elif seen == {"hooked"}:
                self._hooked.append((module, set(steps), work.times(1 / size)))

        with self._paused():
            results = [x for x in output_tensors(output) if storage_of(x) is not None]
            regions = [*map(Region.of, results)]
            if not seen:
                pull_back = functools.partial(_pull_back_smooth, forward, given, operands, work)
                step = Step("call", operands, regions, pull_back, work=work)
                del self.calls[first_call:]
            elif seen <= _COMPILABLE and not self.calls[first_call:]:
                # Its steps stay on the tape. This one, the identity, only marks its output.
                step = Step("call", [*map(self.tape.read, results)], regions, list)
            else:
                return output
            step.module = module
            self.tape.append(self._noted(step))
            self._note_classifier(step, given, results, work)
        return output

    def _run_in_detail(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, options: Any
    ) -> tuple[Any, set[str], list[Step]]:
        """Tape each of a network's steps.

        Returns its output, the kinds of cut that were seen in it, and its steps.
        """
        first_step, first_seen = len(self.tape.steps), len(self._seen)
        random_state, outer = _global_random_state(), self._context
        self._context = torch.is_inference_mode_enabled(), places.custom_function()
        output = forward(*arguments, **options)
        self._context = outer
        seen, steps = set(self._seen[first_seen:]), self.tape.steps[first_step:]
        if _global_random_state() != random_state:
            seen.add("random")
        for part in submodules(module):
            if part._backward_hooks or part._backward_pre_hooks:
                seen.add("custom-backward")
            elif part._forward_hooks and part is not module:  # It may keep a hidden layer's output.
                seen.add("hooked")
        return output, seen, steps

    def _is_like_images(self, tensor: Tensor) -> bool:
        """Whether it may be the images in another form, and not a hidden layer's features."""
        image = self._images.shape[1:]
        if not tensor.is_floating_point():
            return False
        if tensor.ndim == 4 and len(image) == 3:
            return tensor.shape[1] <= 4 or tensor.shape[2:] == image[1:]
        return tensor.shape[1:] == (image.numel(),)

    def _note_classifier(self, step: Step, given: Any, results: list[Tensor], work: Work) -> None:
        """List the call if it turned images into rows, and read no other tensor."""
        arguments, options = given
        first, *others = (*arguments, *options.values())
        if not isinstance(first, Operand) or [*tensors_in(others)] or step.module is None:
            return
        widths = {i: x.shape[1] for i, x in enumerate(results) if x.ndim == 2 and x.shape[1] > 1}
        if not widths or not self._is_like_images(first.value):
            return
        position = min(widths, key=widths.__getitem__)  # Logits are narrower than features.
        output = results[position].detach().clone()
        if len(output) == len(first.value):
            alone = FixedCall(step.module, arguments, options, position)
            self.calls.append(Call(step, first.value, output, position, work, alone))

    def _link_reconstruction(self, tensor: Tensor) -> None:
        """Link a network's input with the image, if it was rebuilt where the tape cannot follow.

        A generator's output is such an input, when gradient steps have made it resemble the image.
        """
        if self.tape.is_live(tensor) or not self._is_like_images(tensor) or not self._hard_steps:
            return
        crossings = Crossings()
        crossings.leave(self._original)
        step = crossings.enter(tensor) or Step("crossing", [self._original], [Region.of(tensor)])
        if self._explain:
            step.findings.append(_cut_at("rebuilt", "an image that is rebuilt"))
        self.tape.append(step)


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
    (first, *others), options = given
    if len(operands) > 1 or first is not operands[0]:
        return []
    taping = Taping(Networks({}), first.value.clone())
    with torch.no_grad():
        taping.run(lambda x: output_tensors(forward(x, *others, **options))[0])
    return [taping.gradient({taping.tape.steps[-1]: cotangents[:1]})]
