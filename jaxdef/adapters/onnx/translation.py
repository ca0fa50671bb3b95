"""Translates an ONNX graph into a graph of ATen operators, for images of one shape.

Whatever does not depend on the image, such as arithmetic on shapes or the dequantising of weights,
is computed here by ONNX Runtime. Every other node gets its rule from `operators`. If it has none,
but the model or the standard defines it as a function of other operators, those are translated.
"""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from jaxdef.adapters.onnx import runtime
from jaxdef.adapters.onnx.inputs import Shape
from jaxdef.adapters.onnx.model import Session, versions_in
from jaxdef.adapters.onnx.one_image import for_one_image
from jaxdef.adapters.onnx.operators import rule_for
from jaxdef.adapters.onnx.operators.quantised import rounded
from jaxdef.adapters.onnx.outputs import Wiring
from jaxdef.adapters.onnx.tensors import Tensor, UnsupportedError, call, pointwise, tensors_in
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.core.errors import cause_of

Versions = Mapping[str, int]

# Even with constant inputs, these do not give constants.
_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}
# These need no data from their input, or take sequences, which ONNX Runtime cannot be given here.
_ALWAYS_BY_RULE = {
    *("Constant", "Identity", "Dropout", "Shape", "Size"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "ConcatFromSequence"),
}
# Results are remembered for inputs of up to this many numbers, since arithmetic on shapes repeats.
_MOST_REMEMBERED = 16


def _attributes(given: Sequence[onnx.AttributeProto], caller: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as Python values. Within a function, they may refer to those of its `caller`."""
    found = {}
    for attribute in given:
        if attribute.ref_attr_name:
            value = caller.get(attribute.ref_attr_name)
        else:
            value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        if value is not None:
            found[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return found


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(code, value.shape)


def _standard_function(
    node: onnx.NodeProto, inputs: list[Any], version: int
) -> tuple[onnx.FunctionProto, dict[str, Any]] | None:
    """The standard's definition of an operator by others, with its attributes' defaults."""
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, version, node.domain)
    if schema.has_function:
        function = schema.function_body
    elif schema.has_context_dependent_function:
        types = [_type_of(x).SerializeToString() for x in inputs]
        body = schema.get_context_dependent_function(node.SerializeToString(), types)
        function = onnx.FunctionProto.FromString(body)
    else:
        return None
    defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
    return function, _attributes(defaults, {})


class Translator:
    """Runs the nodes of one model on arrays and symbolic tensors."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._remembered: dict[str, list[Any]] = {}

    def run(
        self,
        graph: Any,
        given: Mapping[str, Any],
        wanted: Sequence[str],
        versions: Versions,
        caller: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The `wanted` values of a graph, a branch or a function, from the `given` ones."""
        wiring, known = Wiring(graph), ChainMap({"": None}, dict(given))
        weights = {x.name: x for x in getattr(graph, "initializer", ())}
        for name in wiring.leading_to(*wanted):
            if name in weights:
                known[name] = onnx.numpy_helper.to_array(weights[name])
            elif name in wiring.makers and name not in known.maps[0]:
                node = wiring.makers[name]
                with _naming_operator(node):
                    results = self._run_node(node, known, versions, caller or {})
                    known.update(zip(node.output, results, strict=False))
                    known[""] = None
                    if name not in known:
                        raise UnsupportedError("a later output is read")
        return [known[name] for name in wanted]

    def _run_node(
        self,
        node: onnx.NodeProto,
        known: Mapping[str, Any],
        versions: Versions,
        caller: Mapping[str, Any],
    ) -> list[Any]:
        operator, domain = node.op_type, "" if node.domain == "ai.onnx" else node.domain
        inputs = [known.get(name) for name in node.input]
        attributes, version = _attributes(node.attribute, caller), versions.get(domain, 1)
        if function := self._functions.get((node.domain, operator, node.overload)):
            attributes = _attributes(function.attribute_proto, {}) | attributes
            return self._run_function(function, inputs, attributes, len(node.output), versions)
        if operator in _RANDOM:
            raise UntraceableError(f"its operator {operator} draws random numbers")
        if operator == "If":
            if isinstance(inputs[0], Tensor):
                raise UnsupportedError("the branch depends on the image")
            branch = attributes["then_branch" if inputs[0] else "else_branch"]
            return self.run(branch, known, [x.name for x in branch.output], versions, caller)
        has_body = any(x.HasField("g") for x in node.attribute)
        if not (any(tensors_in(inputs)) or has_body or operator in _ALWAYS_BY_RULE):
            return self._fold(operator, inputs, attributes, version, domain, len(node.output))
        if rule := rule_for(operator, domain, version, len(node.output)):
            results = rule(*inputs, **attributes)
            return list(results) if isinstance(results, tuple) else [results]
        if standard := _standard_function(node, inputs, version):
            function, attributes = standard[0], standard[1] | attributes
            return self._run_function(function, inputs, attributes, len(node.output), versions)
        raise UntraceableError(f"there is no rule for its operator {operator}")

    def _run_function(
        self,
        function: onnx.FunctionProto,
        inputs: list[Any],
        attributes: dict[str, Any],
        outputs: int,
        versions: Versions,
    ) -> list[Any]:
        given = dict(zip(function.input, inputs, strict=False))
        versions = {**versions, **versions_in(function)}
        return self.run(function, given, function.output[:outputs], versions, attributes)

    def _fold(
        self, operator: str, inputs: list[Any], attributes: dict[str, Any], *rest: Any
    ) -> list[Any]:
        """`runtime.evaluate`, which is asked only once about the same small inputs."""
        arrays = [x for x in (*inputs, *attributes.values()) if isinstance(x, np.ndarray)]
        if any(x.size > _MOST_REMEMBERED for x in arrays):
            return runtime.evaluate(operator, inputs, attributes, *rest)
        contents = [(x.dtype, x.shape, x.tobytes()) for x in arrays]
        key = repr((operator, [x is None for x in inputs], attributes, contents, rest))
        if key not in self._remembered:
            self._remembered[key] = runtime.evaluate(operator, inputs, attributes, *rest)
        return self._remembered[key]


@contextlib.contextmanager
def _naming_operator(node: onnx.NodeProto) -> Iterator[None]:
    """Turn any failure of a rule into an error that names the operator."""
    try:
        yield
    except UntraceableError:
        raise
    except Exception as error:  # ONNX Runtime still gives the right answers.
        cause = error if isinstance(error, UnsupportedError) else cause_of(error)
        raise UntraceableError(
            f"there is no rule for this use of its operator {node.op_type} ({cause})"
        ) from error


def _as_row(logits: Tensor, count: int) -> Tensor:
    """The logits of the first of `count` images, as `Session.answer` gives them."""
    row = logits.astype(np.float32).reshape((count, -1))
    row = call("slice", row, 0, 0, 1) if count > 1 else row
    return call("cat", [np.zeros((1, 1), np.float32), row], 1) if row.size == 1 else row


def translations(session: Session, image_shape: Shape) -> Iterator[Tensor]:
    """Ways to compute the model's logits from one NCHW image, the quickest first.

    A graph with a fixed batch has two: one that is narrowed to the image, and one that repeats it.
    Raises `UntraceableError` if there is none.
    """
    model, form = session.model, session.calling(image_shape).form
    image = Tensor((1, image_shape[2], *image_shape[:2]), np.float32)
    if (black := session.input.black) is not None:
        image = rounded(pointwise("clamp", image, 0.0, 1.0, 1) * 255.0) + float(black)
        image = image.astype(session.input.dtype)
    one = form._replace(shape=(form.shape[0] // form.batch_size, *form.shape[1:]), batch_size=1)
    batch = image = one.arranged(image.transpose((0, 2, 3, 1)))
    if form.batch_size > 1:
        batch = call("expand", image, form.shape)
    given, wanted = {session.input.name: batch}, [session.scores.logits]
    (logits,) = Translator(model).run(model.graph, given, wanted, versions_in(model))
    if not isinstance(logits, Tensor):
        raise UntraceableError("its scores do not depend on the image")
    if form.batch_size > 1:
        with contextlib.suppress(Exception):  # The shapes may not work out.
            yield _as_row(for_one_image(logits, batch, image), 1)
    yield _as_row(logits, form.batch_size)
