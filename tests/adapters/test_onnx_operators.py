"""Each rule for an ONNX operator, against ONNX Runtime."""

import jax
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from jaxdef.adapters.onnx.model import versions_in  # noqa: E402
from jaxdef.adapters.onnx.operators import RULES  # noqa: E402
from jaxdef.adapters.onnx.tensors import Tensor, as_graph  # noqa: E402
from jaxdef.adapters.onnx.translation import Translator  # noqa: E402
from jaxdef.adapters.pytorch.conversion.interpreter import evaluate  # noqa: E402
from tests.adapters.onnx_graphs import X, in_onnx_runtime, model_of, ms, noise, op  # noqa: E402

SHAPE = 1, 4, 6, 7
FLOAT, INT64, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.UINT8
KERNEL, BIAS, MATRIX = noise(6, 4, 3, 2), noise(6), noise(7, 5)
POSITIVE, SMALL = op.Exp(X), op.Tanh(X)
ROWS, SQUARE = op.Reshape(X, [-1, 7]), op.Slice(X, [0], [6], [3])
PER_CHANNEL = [noise(4, seed=seed) for seed in range(3)]


def floats(x):
    return op.Cast(x, to=FLOAT)


def levels(*shape):
    return (20 * noise(*shape)).round().astype(np.int8)


def branch(operator):
    node = onnx.helper.make_node(operator, [X], [operator])
    output = onnx.helper.make_tensor_value_info(operator, FLOAT, None)
    return onnx.helper.make_graph([node], operator, [], [output])


def resized(**attributes):
    return op.Resize(X, None, None, [1, 4, 9, 5], **attributes)


IN, OUT, WEIGHT = (0.03, np.uint8(120)), (0.11, np.uint8(100)), (0.01, np.int8(0))
Q = op.QuantizeLinear(X, *IN)
Q_ROWS = op.Reshape(Q, [-1, 7])
DYNAMIC = op.DynamicQuantizeLinear(X, outputs=3)
HALVES, PARTS = op.Split(X, axis=1, outputs=2), op.SplitToSequence(X, axis=1, keepdims=0)
SIZE = op.Gather(op.Shape(X), np.int64(1))
PLAIN = "Abs Asinh Atan Cos Cosh Erf Exp Neg Relu Sigmoid Sin Sinh Softplus Softsign Tanh HardSwish"
MORE_PLAIN = "Round Floor Ceil Sign Identity Dropout Elu Selu LeakyRelu HardSigmoid ThresholdedRelu"
REDUCED = "Mean Prod Max Min LogSumExp L1 L2 SumSquare LogSum"

# By a name and a version of the standard: calls that are compiled together.
CASES = {
    ("activations", 20): [
        *(getattr(op, name)(X) for name in f"{PLAIN} {MORE_PLAIN} Mish Gelu".split()),
        *(getattr(op, name)(SMALL) for name in ("Acos", "Asin", "Atanh", "Tan")),
        *(getattr(op, name)(POSITIVE) for name in ("Log", "Sqrt", "Reciprocal")),
        op.Acosh(op.Add(POSITIVE, 1.5)),
        op.Gelu(X, approximate="tanh"),
        op.Celu(X, alpha=2.0),
        op.PRelu(X, noise(4, 1, 1)),
        op.Clip(X, 0.0, 1.5),
        op.Clip(X, None, 0.5),
    ],
    ("arithmetic", 17): [
        *(getattr(op, x)(noise(7), POSITIVE) for x in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
        *(floats(getattr(op, x)(X, SMALL)) for x in ("Equal", "Greater", "GreaterOrEqual", "Less")),
        *(
            floats(getattr(op, x)(op.Less(X, 1.0), op.Greater(X, 0.0)))
            for x in ("And", "Or", "Xor")
        ),
        floats(op.Not(op.IsNaN(op.Sqrt(X)))),
        op.Pow(X, 3.0),
        op.Pow(2.0, X),
        op.Sum(X, SMALL, noise(7)),
        op.Mean(X, SMALL),
        op.Mod(X, 0.7, fmod=1),
        op.Where(op.LessOrEqual(X, 0.2), -1.0, 3.0),
        op.Where(noise(7) > 0, X, 0.0),
        op.Mul(X, op.CastLike(np.int64(3), X)),
        op.Add(X, op.Constant(value_float=2.0)),
        floats(op.Cast(op.Abs(op.Mul(X, 9.0)), to=UINT8)),
        floats(op.Div(op.Cast(op.Mul(X, 9.0), to=INT64), np.int64(2))),
    ],
    ("shapes", 18): [
        op.Reshape(X, op.Concat([0], op.Unsqueeze(SIZE, [0]), [-1], axis=0)),
        op.Div(X, floats(op.Size(X))),
        op.Flatten(X, axis=-2),
        op.Squeeze(op.Unsqueeze(X, [-1, 1]), [0]),
        op.Squeeze(X),
        op.Transpose(X),
        op.Expand(X, [2, 1, 1, 1]),
        op.Tile(X, [1, 2, 1, 3]),
        op.Slice(X, [-1, 1], [-(2**63), 2**63 - 1], [3, 2], [-2, 2]),
        op.Split(X, axis=3, num_outputs=3, outputs=3).output(2),
        op.Split(X, [1, 3], axis=1, outputs=2).output(1),
        op.Concat(X, noise(1, 2, 6, 7), X, axis=-3),
        op.Pad(X, [0, 1, 2, -1, 0, 0, 1, 3], 0.5),
        *(op.Pad(X, [1, 2, 0, 3], None, [2, 3], mode=mode) for mode in ("reflect", "edge")),
        *(op.Gather(X, x, axis=2) for x in (np.int64(-1), [4, 2, 0], [1, 1, -2], [[0, 5]])),
        op.Gather(noise(7, 3), op.ArgMax(X, axis=3)),
        op.GatherElements(X, np.arange(168).reshape(SHAPE) % 5, axis=2),
        op.GatherND(X, [[0, 1], [0, 3]]),
        op.ScatterND(X, [[0, 1], [0, 3]], op.GatherND(SMALL, [[0, 0], [0, 2]])),
        op.ScatterND(noise(3, 4, 6, 7), [[1]], X),
        *(op.DepthToSpace(op.Tile(X, [1, 2, 1, 1]), blocksize=2, mode=x) for x in ("DCR", "CRD")),
        op.SpaceToDepth(SQUARE, blocksize=2),
        op.Trilu(X, np.int64(1), upper=0),
        op.SequenceAt(PARTS, np.int64(-1)),
        op.ConcatFromSequence(op.SequenceConstruct(X, SMALL), axis=2, new_axis=1),
        op.ConcatFromSequence(op.SequenceInsert(op.SequenceEmpty(), X), axis=0),
        op.If(op.Equal(SIZE, np.int64(4)), then_branch=branch("Sin"), else_branch=branch("Cos")),
    ],
    ("reductions", 18): [
        *(getattr(op, f"Reduce{x}")(POSITIVE, [1, -1], keepdims=0) for x in REDUCED.split()),
        op.ReduceSum(X),
        op.ReduceSum(X, noop_with_empty_axes=1),
        op.GlobalAveragePool(X),
        op.GlobalMaxPool(X),
        floats(op.ArgMin(op.Relu(X), axis=2, select_last_index=1)),
        op.TopK(X, [3], axis=2, outputs=2),
        op.CumSum(X, np.int64(2), exclusive=1, reverse=1),
        op.Softmax(X, axis=1),
        op.LogSoftmax(X),
        op.LpNormalization(X, axis=1),
    ],
    ("layers", 21): [
        op.Conv(X, KERNEL, BIAS, pads=[0, 1, 2, 0], strides=[2, 1], dilations=[1, 2]),
        *(op.Conv(X, KERNEL, auto_pad=x, strides=[2, 2]) for x in ("SAME_UPPER", "SAME_LOWER")),
        op.Conv(X, noise(8, 1, 3, 3), group=4, auto_pad="VALID"),
        op.Conv(op.Reshape(X, [1, 4, -1]), noise(2, 4, 5), pads=[1, 2]),
        op.ConvTranspose(X, noise(4, 3, 3, 3), strides=[2, 2], pads=[1, 0, 2, 1], group=2),
        op.ConvTranspose(X, noise(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
        op.MaxPool(X, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1),
        op.MaxPool(X, kernel_shape=[2, 2], dilations=[2, 1]),
        op.MaxPool(op.Reshape(X, [1, 4, -1]), kernel_shape=[3], strides=[2]),
        op.AveragePool(X, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
        op.AveragePool(X, kernel_shape=[3, 3], pads=[1, 0, 2, 1], count_include_pad=1),
        op.MatMul(X, op.Transpose(X, perm=[0, 1, 3, 2])),
        op.MatMul(noise(2, 6), X),
        op.Gemm(ROWS, MATRIX.T, noise(5), alpha=2.0, beta=0.5, transB=1),
        op.Gemm(ROWS, noise(24, 3), transA=1),
        op.Einsum(X, MATRIX, equation="nchw, wk -> nkc"),
        op.BatchNormalization(X, *PER_CHANNEL, np.exp(noise(4)), epsilon=0.1),
        op.InstanceNormalization(X, *PER_CHANNEL[:2]),
        op.InstanceNormalization(op.Reshape(X, [0, 2, -1]), noise(2), noise(2, seed=1)),
        op.GroupNormalization(X, *PER_CHANNEL[:2], num_groups=2),
        op.LayerNormalization(X, noise(6, 7), noise(6, 7, seed=1), axis=2),
        op.LRN(X, size=3, alpha=0.5),
        resized(),
        resized(mode="linear", coordinate_transformation_mode="align_corners"),
        resized(mode="linear", antialias=1),
        op.Resize(X, None, [1, 1, 1.5, 2], mode="cubic"),
        op.Pad(X, [0, 0, 1, 2, 0, 0, 0, 3], mode="wrap"),
    ],
    ("defined by other operators", 23): [
        op.MeanVarianceNormalization(X),
        op.Shrink(X, lambd=0.4, bias=0.1),
        op.RMSNormalization(X, noise(7)),
        op.Attention(X, SMALL, POSITIVE),
    ],
    ("as they were in old versions", 9): [
        op.Softmax(X),
        op.LogSoftmax(X, axis=2),
        op.Clip(X, min=-0.5, max=1.0),
        op.Slice(X, starts=[1], ends=[-1], axes=[2]),
        op.Pad(X, pads=[0, 0, 1, 1, 0, 0, 1, 1], value=2.0),
        op.Squeeze(op.Unsqueeze(X, axes=[2]), axes=[0]),
        op.ReduceSum(X, axes=[2]),
        HALVES.output(1),
        *(op.Upsample(X, [1, 1, 2, 3.0], mode=mode) for mode in ("nearest", "linear")),
    ],
    ("the first Resize", 10): [op.Resize(X, [1, 1, 2, 1.5]), op.Resize(X, [1, 1, 0.5, 0.6])],
    ("quantised", 17): [
        op.DequantizeLinear(Q, *IN),
        floats(op.QuantizeLinear(X, [0.1, 0.01, 0.2, 0.3], levels(4), axis=1)),
        floats(op.QuantizeLinear(X, 0.004)),
        ms.DequantizeLinear(ms.QuantizeLinear(X, *IN), *IN),
        op.Conv(X, op.DequantizeLinear(levels(6, 4, 3, 2), np.abs(BIAS), levels(6), axis=0)),
        op.DequantizeLinear(DYNAMIC, DYNAMIC.output(1), DYNAMIC.output(2)),
        floats(op.ConvInteger(DYNAMIC, levels(6, 4, 3, 2).view(np.uint8), DYNAMIC.output(2))),
        floats(op.MatMulInteger(DYNAMIC, levels(7, 5), DYNAMIC.output(2), np.int8(3))),
        floats(
            op.QLinearConv(
                *(Q, *IN, levels(6, 4, 3, 2), np.abs(BIAS) / 50, np.zeros(6, np.int8), *OUT),
                (500 * BIAS).astype(np.int32),
                pads=[1] * 4,
            )
        ),
        floats(op.QLinearMatMul(Q, *IN, levels(7, 5), *WEIGHT, *OUT)),
        floats(ms.QGemm(Q_ROWS, *IN, levels(5, 7), *WEIGHT, np.int32([900] * 5), *OUT, transB=1)),
        ms.MatMulIntegerToFloat(Q, levels(7, 5), 0.03, 0.01, IN[1], WEIGHT[1], noise(5)),
        ms.DynamicQuantizeMatMul(X, levels(7, 5), *WEIGHT, noise(5)),
        *(floats(x(Q, *IN, Q, *IN, *OUT)) for x in (ms.QLinearAdd, ms.QLinearMul)),
        *(floats(x(Q, *IN, *OUT)) for x in (ms.QLinearSigmoid, ms.QLinearGlobalAveragePool)),
        floats(ms.QLinearLeakyRelu(Q, *IN, *OUT, alpha=0.2)),
        floats(ms.QLinearAveragePool(Q, *IN, *OUT, kernel_shape=[3, 3])),
        floats(ms.QLinearSoftmax(Q, *IN, 1 / 256, np.uint8(0), axis=-1, opset=13)),
        floats(ms.QLinearConcat(*OUT, Q, *IN, Q, *OUT, axis=1)),
    ],
    ("fused", 17): [
        ms.FusedConv(X, KERNEL, BIAS, activation="Clip", activation_params=[0.0, 2.0]),
        ms.FusedGemm(ROWS, MATRIX, noise(5), activation="LeakyRelu", activation_alpha=0.3),
        ms.FusedMatMul(X, SMALL, transB=1, alpha=0.5),
        ms.SkipLayerNormalization(*(op.Squeeze(x) for x in (X, SMALL)), noise(7), noise(7, seed=1)),
        *(x(X, noise(7)) for x in (ms.BiasGelu, ms.FastGelu)),
        *(x(X) for x in (ms.Gelu, ms.QuickGelu)),
    ],
}


def in_jax(model):
    """A function from the model's input to all of its outputs."""
    names, image = [x.name for x in model.graph.output], Tensor(SHAPE, np.float32)
    outputs = Translator(model).run(model.graph, {X: image}, names, versions_in(model))
    graphs = [(graph, jax.device_put(weights)) for graph, weights in map(as_graph, outputs)]
    return lambda x: [evaluate(graph, weights, x, [graph.output])[0] for graph, weights in graphs]


def model_with(calls, opset=17):
    return model_of({f"y{i}": op.Identity(x) for i, x in enumerate(calls)}, SHAPE, opset)


@pytest.mark.parametrize(("name", "opset"), CASES)
def test_rules_agree_with_onnx_runtime(name, opset):
    calls, x = CASES[name, opset], noise(*SHAPE)
    model = model_with(calls, opset)
    results = zip(calls, jax.jit(in_jax(model))(x), in_onnx_runtime(model, x), strict=True)
    wrong = [
        (place, call.operator)
        for place, (call, ours, theirs) in enumerate(results)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-4, 1e-4)
    ]
    assert not wrong


def test_every_rule_is_tested():
    models = [model_with(calls, opset) for (_, opset), calls in CASES.items()]
    nodes = [node for model in models for node in model.graph.node]
    assert set(RULES) <= {f"{x.domain}.{x.op_type}".lstrip(".") for x in nodes}


def gradient_of(call, x):
    function = in_jax(model_with([call]))
    return np.asarray(jax.jit(jax.grad(lambda x: function(x)[0].sum()))(x))


def test_quantising_has_the_identitys_gradient_within_its_range():
    x, scale = noise(*SHAPE), (1 / 255, np.uint8(0))
    gradient = gradient_of(op.DequantizeLinear(op.QuantizeLinear(X, *scale), *scale), x)
    np.testing.assert_allclose(gradient, (x > 0) & (x < 1), atol=1e-6)


@pytest.mark.parametrize(
    "step",
    [op.Sign(X), op.Sign(op.Add(op.Sign(X), 0.1)), op.Where(op.Less(X, 0.0), -1.0, 1.0)],
    ids=["sign", "larq", "where"],
)
def test_each_way_of_binarising_has_the_gradient_of_one_smoothed_step(step):
    x = noise(*SHAPE)
    width = 0.3 * np.sqrt(np.mean(x**2))
    expected = jax.grad(lambda x: (x / (x**2 + width**2) ** 0.5).sum())(x)
    np.testing.assert_allclose(gradient_of(step, x), expected, rtol=1e-3)
