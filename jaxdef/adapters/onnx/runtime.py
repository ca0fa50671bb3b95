"""Starts ONNX Runtime, for a whole model or for one operator. Only this file imports it."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from jaxdef.core.runtime.threads import usable_cores

# ONNX Runtime would otherwise send reports on each model to its makers. It reads this at import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

VERSION: str = onnxruntime.__version__
_ONLY_FATAL = 4
# A version of the file format that old releases of ONNX Runtime read too.
_IR_VERSION = 8
_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ (\S+ )?\S+\(.*?\) ")


def reason_in(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its codes and the places in its source."""
    return _PREFIX.sub("", " ".join(str(error).split()))[:300].rstrip(".")


def start_session(content: bytes, is_brief: bool = False) -> Any:
    """A session on the CPU for a serialised model. A brief one is for a single, small call."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL  # Its errors are raised as well.
    options.intra_op_num_threads = 1 if is_brief else usable_cores()
    # Its idle threads would otherwise keep the cores busy while JAX needs them.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if is_brief:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        content, options, providers=["CPUExecutionProvider"], enable_fallback=0
    )


def evaluate(
    operator: str,
    inputs: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
    version: int,
    domain: str = "",
    outputs: int = 1,
) -> list[Any]:
    """One operator's outputs for constant inputs, as of this version of its domain."""
    names = ["" if x is None else f"input{place}" for place, x in enumerate(inputs)]
    results = [f"output{place}" for place in range(outputs)]
    node = onnx.helper.make_node(operator, names, results, domain=domain)
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value)
        # An empty list does not show its type.
        kind = onnx.AttributeProto.INTS if value == [] else None
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    pairs = zip(inputs, names, strict=True)
    constants = [onnx.numpy_helper.from_array(x, name) for x, name in pairs if x is not None]
    wanted = [onnx.ValueInfoProto(name=name) for name in results]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], operator, [], wanted, constants),
        opset_imports=[onnx.helper.make_opsetid(domain, version)],
        ir_version=_IR_VERSION,
    )
    return start_session(model.SerializeToString(), is_brief=True).run(None, {})
