"""Which of a graph's tensors count as layers, and what each is called."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jaxdef.detectors.hidden.graph import Node

# Operations that only rearrange the next layer's input, and so never count as a layer's output.
_REARRANGING = {"reshape", "transpose", "pad", "slice", "squeeze", "broadcast_in_dim", "gather"}
# The number of stages in a model whose resolution does not change.
_EVEN_STAGES = 4


def _trunk(nodes: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    """Yield the tensors that no shortcut passes by, each with its depth in layers with weights."""
    last_read = {source: place for place, node in enumerate(nodes) for source in node.inputs}
    # `reach` is the last place at which any earlier tensor is still read.
    reach = depth = 0
    for place, node in enumerate(nodes):
        if node.has_weights:
            depth += 1
        if reach <= place and depth and node.operation not in _REARRANGING:
            yield depth, node
        reach = max(reach, last_read.get(node, 0))


def _blocks(nodes: Sequence[Node]) -> list[Node]:
    """The trunk after each layer or residual block, with its activation and before any pooling."""
    blocks: dict[int, Node] = {}
    for (depth, _), run in itertools.groupby(_trunk(nodes), lambda x: (x[0], x[1].positions)):
        blocks.setdefault(depth, [*run][-1][1])
    return [*blocks.values()]


def _stages(blocks: Sequence[Node], has_attention: bool) -> list[Node]:
    """The last block at each resolution; or, where that hardly changes, evenly spaced ones."""
    blocks = [block for block in blocks if block.positions > 1] or blocks[:-1]
    last = [[*run][-1] for _, run in itertools.groupby(blocks, lambda node: node.positions)]
    # A transformer has two resolutions as soon as it adds a class token.
    if len(last) > (2 if has_attention else 1):
        return last
    places = {math.ceil(len(blocks) * (n + 1) / _EVEN_STAGES) - 1 for n in range(_EVEN_STAGES)}
    return [block for place, block in enumerate(blocks) if place in places]


def head_of(nodes: Sequence[Node]) -> Node | None:
    """The final linear layer, if the scores are one for one its outputs."""
    last = next((node for node in reversed(nodes) if node.has_weights), None)
    if last is None or len(last.inputs) > 1 or last.inputs[0].positions > 1:
        return None
    return last if math.prod(last.shape) == math.prod(nodes[-1].shape) else None


def _before_head(nodes: Sequence[Node]) -> Sequence[Node]:
    """The nodes up to the input of the final linear layer, or all of them if there is none."""
    head = head_of(nodes)
    return nodes[: nodes.index(head.inputs[0]) + 1] if head else nodes


def default_layers(nodes: Sequence[Node]) -> dict[str, Node]:
    """`stage1` and so on, then `features`. A model with no hidden layer has none."""
    body = _before_head(nodes)
    if not any(node.has_weights for node in body):
        return {}
    has_attention = any(x.operation == "dot_general" and len(x.inputs) == 2 for x in body)
    stages = [x for x in _stages(_blocks(body), has_attention) if x is not body[-1]]
    return {f"stage{n}": node for n, node in enumerate(stages, 1)} | {"features": body[-1]}


def _scopes(nodes: Sequence[Node]) -> dict[str, Node]:
    """The last tensor in each named scope. linen opens one for every module."""
    scopes = [node.scope for node in nodes if node.scope]
    has_root = len({scope[0] for scope in scopes}) == 1 and any(len(x) > 1 for x in scopes)
    start = 1 if has_root else 0  # A scope around the whole model is left out of the names.
    return {
        "/".join(node.scope[start:end]): node
        for node in nodes
        for end in range(start + 1, len(node.scope) + 1)
    }


def _owners(nodes: Sequence[Node]) -> dict[str, Node]:
    """Name layers by their weights' paths. A layer's output is the last tensor that reads them."""
    paths = ((path, node) for node in nodes for path in sorted(node.parameters))
    owners = {
        path.removeprefix("params/").removesuffix("/value").rpartition("/")[0]: node
        for path, node in paths
    }
    return {name: node for name, node in owners.items() if name}


def affine_layers(nodes: Sequence[Node]) -> dict[str, Node]:
    """The product in each convolution and linear layer, on the trunk or off it."""
    return {f"affine{n}": x for n, x in enumerate((x for x in nodes if x.has_weights), 1)}


def all_layers(nodes: Sequence[Node]) -> dict[str, Node]:
    """Every layer that has one of jaxdef's own names."""
    blocks = {f"block{n}": node for n, node in enumerate(_blocks(_before_head(nodes)), 1)}
    return default_layers(nodes) | blocks | affine_layers(nodes) | {"scores": nodes[-1]}


def own_layers(nodes: Sequence[Node]) -> dict[str, Node]:
    """The layers by the names that the model's author gave them."""
    return _scopes(nodes) or _owners(nodes)
