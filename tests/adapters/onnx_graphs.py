"""Writes small ONNX models as nested calls, as in `op.Relu(op.Conv(X, kernel, pads=[1] * 4))`."""

import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxdef.adapters.onnx.runtime import start_session

X = "x"
_OF_ONNX_RUNTIME = "com.microsoft"


class Call(NamedTuple):
    operator: str
    inputs: tuple
    attributes: dict
    domain: str
    outputs: int
    place: int = 0

    def output(self, place):
        return self._replace(place=place)


class _Operators:
    def __init__(self, domain):
        self._domain = domain

    def __getattr__(self, name):
        return lambda *inputs, outputs=1, **named: Call(name, inputs, named, self._domain, outputs)


op, ms = _Operators(""), _Operators(_OF_ONNX_RUNTIME)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model_of(outputs, shape, opset=17, dtype=np.float32, output_types=None):
    """The model that computes one call, or a mapping of them by name, from an input `X`."""
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    nodes, weights, results, numbers = [], [], {}, itertools.count()

    def name_of(x):
        if x is None or isinstance(x, str):
            return x or ""
        if not isinstance(x, Call):
            array = np.asarray(x)
            is_double = array.dtype == np.float64
            array = array.astype(np.float32) if is_double else array
            weights.append(numpy_helper.from_array(array, f"w{next(numbers)}"))
            return weights[-1].name
        if id(x.attributes) not in results:
            inputs = [name_of(each) for each in x.inputs]
            names = results[id(x.attributes)] = [f"v{next(numbers)}" for _ in range(x.outputs)]
            node = helper.make_node(x.operator, inputs, names, domain=x.domain, **x.attributes)
            nodes.append(node)
        return results[id(x.attributes)][x.place]

    renamed = {name_of(x): name for name, x in outputs.items()}
    for node in nodes:
        node.input[:], node.output[:] = (
            [renamed.get(name, name) for name in names] for names in (node.input, node.output)
        )
    types = dict.fromkeys(outputs, np.float32) | (output_types or {})
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), sizes)
        for name, kind, sizes in [(X, dtype, shape), *((x, types[x], None) for x in outputs)]
    ]
    graph = helper.make_graph(nodes, "test", declared[:1], declared[1:], weights)
    versions = [helper.make_opsetid("", opset), helper.make_opsetid(_OF_ONNX_RUNTIME, 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=10)


def saved(path, *arguments, **options):
    onnx.save(model_of(*arguments, **options), path)
    return path


def in_onnx_runtime(model, x):
    return start_session(model.SerializeToString()).run(None, {X: x})
