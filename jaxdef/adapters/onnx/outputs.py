"""Finds the class scores among a graph's outputs, and the logits that they were made from."""

import re
from typing import NamedTuple

import onnx

from jaxdef.core.errors import InputError

_SOFTMAXES = {"Softmax", "QLinearSoftmax", "Sigmoid", "QLinearSigmoid"}
# These operators keep the order of the classes' scores.
_KEEPING_ORDER = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("QuantizeLinear", "DequantizeLinear"),
}
# These turn scores into a label, into the leading classes, or into a table by class.
_SUMMARISING = {"ArgMax", "TopK", "ZipMap"}
# These may pick one of the scores, such as the confidence in the label.
_PICKING = {"ReduceMax", "Gather", "GatherElements", "GatherND", "Slice", "Split"}
# What the scores' name is likely to hold, the likeliest first.
_USUAL_NAMES = "logit", "prob|score|softmax", "pred|class"


class Scores(NamedTuple):
    """The names of two values in a graph. They are the same unless it ends in a softmax."""

    answer: str
    """The scores that the file gives, of which the highest is its label."""
    logits: str


class Wiring:
    """Which node of a graph gives each value."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.makers = {name: node for node in graph.node for name in node.output if name}

    def sources_of(self, name: str) -> list[str]:
        """The values that the node which makes this one reads, within its branches too."""
        return names_read_by(self.makers[name]) if name in self.makers else []

    def leading_to(self, *names: str) -> list[str]:
        """These values and all that they depend on, each after those that it is made from."""
        order: dict[str, None] = {}
        seen, stack = set(), [(name, False) for name in reversed(names)]
        while stack:
            name, is_ready = stack.pop()
            if is_ready:
                order[name] = None
            elif name not in seen:
                seen.add(name)
                stack += [(name, True), *((x, False) for x in reversed(self.sources_of(name)))]
        return list(order)

    def last_node(self, name: str, operators: set[str]) -> onnx.NodeProto | None:
        """The node with one of these operators that makes a value, but for its form and type."""
        for _ in self.makers:  # A bound, since a damaged graph may hold a cycle.
            node = self.makers.get(name)
            if node is None or not node.input or node.op_type not in operators | _KEEPING_ORDER:
                break
            if node.op_type in operators:
                return node
            name = node.input[0]
        return None


def names_read_by(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the values that its branches read or return."""
    names = [*node.input]
    for branch in (x.g for x in node.attribute if x.HasField("g")):
        names += [name for inner in branch.node for name in names_read_by(inner)]
        names += [x.name for x in branch.output]
    return [name for name in names if name]


def _could_be_scores(output: onnx.ValueInfoProto) -> bool:
    """Whether it is declared as floats, and not as a map or a sequence for each image."""
    declared, types = output.type.tensor_type, onnx.TensorProto
    long_axes = sum(x.dim_value > 1 for x in declared.shape.dim[1:])
    return declared.elem_type in (types.FLOAT, types.FLOAT16, types.DOUBLE) and long_axes <= 1


def _choose_output(graph: onnx.GraphProto, wiring: Wiring) -> str | None:
    """The output that holds the classes' scores or the label, or None if several might."""
    outputs = [x for x in graph.output if _could_be_scores(x)]
    labels = [x for x in graph.output if wiring.last_node(x.name, _SUMMARISING)]
    if labels:  # A confidence often comes with them.
        outputs = [x for x in outputs if not wiring.last_node(x.name, _PICKING)]
    names = [x.name for x in outputs or labels or graph.output]
    for pattern in _USUAL_NAMES:
        names = [x for x in names if re.search(pattern, x, re.IGNORECASE)] or names
    names = [x for x in names if not re.search("aux|embed|feat", x, re.IGNORECASE)] or names
    # Features come before the scores, and logits before their probabilities.
    earlier = {source for name in names for source in wiring.leading_to(name)[:-1]}
    names = [x for x in names if x not in earlier]
    return names[0] if len(names) == 1 else None


def is_picked_probability(graph: onnx.GraphProto, name: str) -> bool:
    """Whether a value is picked from among a softmax's or a sigmoid's results."""
    wiring = Wiring(graph)
    picking = wiring.last_node(name, _PICKING)
    return bool(picking and wiring.last_node(picking.input[0], _SOFTMAXES))


def _dequantised_input(graph: onnx.GraphProto, node: onnx.NodeProto) -> str:
    """Add a node that turns a quantised operator's input into floats, and name its result."""
    name = f"{node.input[0]}/dequantised by jaxdef"
    graph.node.append(onnx.helper.make_node("DequantizeLinear", node.input[:3], [name]))
    return name


def expose_scores(graph: onnx.GraphProto, output: str | None) -> Scores:
    """Find the graph's scores, or take the named `output`, and make its logits an output too."""
    wiring, listed = Wiring(graph), [x.name for x in graph.output]
    answer = output or _choose_output(graph, wiring)
    if answer is None or answer not in listed:
        found = f"it has no output {output!r}" if output else "several outputs could be its scores"
        raise InputError(
            f"{found}; name one of {', '.join(listed)} after the file, as in FILE.onnx:{listed[0]}"
        )
    if summary := wiring.last_node(answer, _SUMMARISING):
        answer = summary.input[0]
    logits = answer
    for _ in range(2):  # A softmax is sometimes added to a graph that ends in one already.
        if softmax := wiring.last_node(logits, _SOFTMAXES):
            is_quantised = softmax.op_type.startswith("QLinear")
            logits = _dequantised_input(graph, softmax) if is_quantised else softmax.input[0]
    added = [name for name in dict.fromkeys((answer, logits)) if name not in listed]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
    return Scores(answer, logits)
