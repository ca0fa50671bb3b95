"""ONNX files as models: how they are opened, judged and attacked, and what is refused."""

import gzip
import importlib.util
import subprocess
import sys

import jax
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

import jaxdef  # noqa: E402
from jaxdef.adapters.behaviour import Behaviour  # noqa: E402
from jaxdef.adapters.onnx import operators, search_copies  # noqa: E402
from jaxdef.cli import main  # noqa: E402
from jaxdef.search.search_copy import SearchCopy  # noqa: E402
from jaxdef.storage.fingerprints.objects import Identity  # noqa: E402
from tests.adapters.onnx_graphs import X, in_onnx_runtime, model_of, ms, noise, op, saved  # noqa: E402

FLOAT = onnx.TensorProto.FLOAT
SHAPE, NHWC, NCHW = (6, 5, 3), ["n", 6, 5, 3], ["n", 3, 6, 5]
IMAGES = np.random.default_rng(0).integers(0, 256, (24, *SHAPE)).astype(np.float32) / 255
WEIGHTS = noise(90, 4) - noise(90, 4).mean(0)
LOGITS = IMAGES.reshape(24, -1) @ WEIGHTS
LABELS = LOGITS.argmax(1)
EPS = 0.03


def linear(x=X, batch=-1):
    """The test's classifier, from pixels in the order of NHWC."""
    return op.MatMul(op.Reshape(x, [batch, 90]), WEIGHTS)


def channels_last(x):
    return op.Transpose(x, perm=[0, 2, 3, 1])


def floats(x):
    return op.Cast(x, to=FLOAT)


def least_margins(eps=EPS):
    """The linear classifier's exact least margin within the radius, for each image."""
    flat = IMAGES.reshape(24, 1, -1)
    slopes = WEIGHTS.T[LABELS][:, None] - WEIGHTS.T
    margins = (slopes * (flat - eps * np.sign(slopes)).clip(0, 1)).sum(-1)
    return np.where(np.arange(4) == LABELS[:, None], np.inf, margins).min(1)


def copy_of(model):
    return SearchCopy.optimised(model, IMAGES)


def scores_of(defense, images=IMAGES):
    return np.asarray(defense(jax.random.key(0), images).scores)


@pytest.fixture
def opened(tmp_path):
    return lambda *graph, **options: jaxdef.load(saved(tmp_path / "net.onnx", *graph, **options))


@pytest.mark.parametrize(
    ("graph", "sizes", "dtype"),
    [
        (linear(), NHWC, np.float32),
        (linear(channels_last(X)), NCHW, np.float32),
        (linear(op.Conv(X, np.eye(3)[::-1, :, None, None])), None, np.float32),
        (linear(), ["n", 90], np.float32),
        (linear(op.Transpose(X, perm=[1, 2, 0])), [3, 6, 5], np.float32),
        (linear(batch=1), [1, 90, 1], np.float32),
        (linear(channels_last(X), batch=5), [5, 3, 6, 5], np.float32),
        (linear(op.Div(floats(X), 255.0)), NHWC, np.uint8),
        (linear(op.DequantizeLinear(X, 1 / 255, np.int8(-128))), NHWC, np.int8),
        (linear(floats(X)), NHWC, np.float16),
    ],
    ids=["nhwc", "nchw", "open", "flat", "unbatched", "column", "fixed", "uint8", "int8", "half"],
)
def test_each_form_of_input_is_judged_and_converted(opened, graph, sizes, dtype):
    model, expected = opened(graph, sizes, dtype=dtype), LOGITS
    if sizes is None:  # That graph reverses the channels, and flattens them one after another.
        expected = IMAGES[..., ::-1].transpose(0, 3, 1, 2).reshape(24, -1) @ WEIGHTS
    copy = copy_of(model)
    assert isinstance(copy.defense, search_copies.ConvertedModel) and copy.has_gradient_path
    for defense in (model, copy.defense):
        np.testing.assert_allclose(scores_of(defense), expected, atol=1e-2)


def test_a_flat_input_from_pytorch_holds_one_channel_after_another(tmp_path):
    model = model_of(linear(channels_last(op.Reshape(X, [-1, 3, 6, 5]))), ["n", 90])
    model.producer_name = "pytorch"
    onnx.save(model, tmp_path / "net.onnx")
    np.testing.assert_allclose(scores_of(jaxdef.load(tmp_path / "net.onnx")), LOGITS, atol=1e-4)


def largest_value(copy):
    (graph,) = copy.defense.copy.graphs
    return max(np.prod(node.results[0].shape) for node in graph.nodes)


def test_a_fixed_batch_is_narrowed_to_one_image(opened):
    tokens = op.Concat(noise(1, 1, 15).repeat(4, 0), op.Reshape(X, [4, 6, 15]), axis=1)
    # PyTorch's attention layers put the batch second, and then merge it with the tokens.
    rows = op.Reshape(op.Transpose(tokens, perm=[1, 0, 2]), [28, 15])
    by_token = op.Reshape(op.MatMul(rows, noise(15, 4)), [7, 4, 4])
    copy = copy_of(opened(op.ReduceSum(by_token, [0], keepdims=0), [4, *SHAPE]))
    assert largest_value(copy) == 7 * 15


@pytest.mark.parametrize("batch", ["n", 4])
def test_images_do_not_affect_each_other_through_a_statistic_of_the_batch(opened, batch):
    model = opened(linear(op.Sub(X, op.ReduceSum(op.Mul(X, 1e-3)))), [batch, *SHAPE])
    alone = np.concatenate([scores_of(model, image[None]) for image in IMAGES[:5]])
    np.testing.assert_array_equal(scores_of(model, IMAGES[:5]), alone)


def test_a_graph_that_cannot_be_narrowed_is_converted_with_its_whole_batch(opened):
    model = opened(linear(op.Mul(X, op.ReduceSum(op.Mul(X, 1e-2)))), [4, *SHAPE])
    copy = copy_of(model)
    assert largest_value(copy) == 4 * 90
    np.testing.assert_allclose(scores_of(copy.defense), scores_of(model), atol=1e-3)


LINEAR, LEVELS = linear(), (1 / 256, np.uint8(0))
HIDDEN = op.MatMul(op.Flatten(X), np.eye(90))


@pytest.mark.parametrize(
    ("outputs", "types"),
    [
        ({"y": op.Softmax(LINEAR)}, {}),
        ({"y": op.Reshape(op.Softmax(op.Unsqueeze(LINEAR, [2, 3]), axis=1), [-1, 4])}, {}),
        ({"y": op.DequantizeLinear(op.QuantizeLinear(op.Softmax(LINEAR), *LEVELS), *LEVELS)}, {}),
        ({"a": HIDDEN, "b": op.MatMul(HIDDEN, WEIGHTS)}, {}),
        ({"other": op.Neg(HIDDEN), "logits": LINEAR}, {}),
        ({"label": op.ArgMax(LINEAR, axis=1), "y": op.Softmax(LINEAR)}, {"label": np.int64}),
        ({"label": op.ArgMax(LINEAR, axis=1)}, {"label": np.int64}),
    ],
    ids=["softmax", "maps", "quantised", "features", "named", "with-label", "only-label"],
)
def test_the_logits_are_found_among_the_outputs(opened, outputs, types):
    model = opened(outputs, NHWC, output_types=types)
    np.testing.assert_allclose(scores_of(model), LOGITS, atol=1e-4)


def test_the_label_is_the_files_own_where_its_probabilities_tie(opened):
    coarse = op.QuantizeLinear(LINEAR, 0.1, np.uint8(128))
    graph = ms.QLinearSoftmax(coarse, 0.1, np.uint8(128), 0.7, np.uint8(0), axis=1, opset=13)
    verdict = jaxdef.predict(opened(floats(graph), NHWC), IMAGES)
    own = in_onnx_runtime(model_of(floats(graph), NHWC), IMAGES)[0].argmax(1)
    assert verdict.label.tolist() == own.tolist()
    np.testing.assert_allclose(verdict.scores, LOGITS.clip(-12.8, 12.7), atol=0.06)


def test_a_lone_probability_is_read_as_two_classes(opened):
    model = opened(op.Sigmoid(op.MatMul(op.Flatten(X), WEIGHTS[:, :1])), NHWC)
    assert (jaxdef.predict(model, IMAGES).label == (LOGITS[:, 0] > 0)).all()
    np.testing.assert_allclose(scores_of(copy_of(model).defense) @ [-1, 1], LOGITS[:, 0], atol=1e-4)


def test_an_output_must_be_named_where_two_could_be_the_scores(tmp_path):
    path = saved(tmp_path / "net.onnx", {"a": linear(op.Neg(X)), "b": LINEAR}, NHWC)
    with pytest.raises(jaxdef.InputError, match="name one of a, b after the file"):
        jaxdef.load(path)
    with pytest.raises(jaxdef.InputError, match="no output 'c'"):
        jaxdef.load(f"{path}:c")
    np.testing.assert_allclose(scores_of(jaxdef.load(f"{path}:b")), LOGITS, atol=1e-4)


def test_a_models_own_functions_are_converted(tmp_path):
    model = model_of(op.Head(X, slope=1.0), NHWC)
    body = [
        onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(WEIGHTS)),
        onnx.helper.make_node("Flatten", ["a"], ["flat"]),
        onnx.helper.make_node("MatMul", ["flat", "w"], ["z"]),
        onnx.helper.make_node("LeakyRelu", ["z"], ["b"]),
    ]
    body[-1].attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    head = onnx.helper.make_function(
        "own", "Head", ["a"], ["b"], body, model.opset_import, ["slope"]
    )
    model.functions.append(head)
    model.graph.node[0].domain = "own"
    model.opset_import.add(domain="own", version=1)
    onnx.save(model, tmp_path / "net.onnx")
    copy = copy_of(jaxdef.load(tmp_path / "net.onnx"))
    assert copy.paths[0].compiled
    np.testing.assert_allclose(scores_of(copy.defense), LOGITS, atol=1e-4)


def test_a_set_of_operators_that_is_too_old_for_onnx_runtime_is_upgraded(tmp_path):
    model = model_of(op.Gemm(op.Flatten(X), WEIGHTS, np.zeros(4), broadcast=1), [1, *SHAPE], 6)
    onnx.save(model, tmp_path / "net.onnx")
    np.testing.assert_allclose(scores_of(jaxdef.load(tmp_path / "net.onnx")), LOGITS, atol=1e-4)


STRONG = jaxdef.attacks.APGDT(steps=5, classes=3)


def test_gradients_find_exactly_the_breaks_that_exist_behind_a_saturated_softmax(opened):
    model = opened(op.Softmax(op.Mul(linear(op.Div(X, 255.0)), 1000.0)), NHWC)
    model = jaxdef.normalised(model, 0, 1 / 255)
    outcome = jaxdef.run(STRONG, model, IMAGES, LABELS, jaxdef.Linf(EPS))
    assert 4 < outcome.success.sum() < 20
    assert outcome.success.tolist() == (least_margins() < 0).tolist()
    assert outcome.modules == (
        "net.onnx was compiled to JAX for the search, and judged in ONNX Runtime.",
    )
    assert "probabilities" in [x.kind for x in outcome.diagnostics]


def test_a_break_that_only_the_copy_sees_is_searched_again_on_onnx_runtime(opened, monkeypatch):
    # This copy believes every image broken from the start, and so stops at once.
    wrong = -100 * np.eye(4, dtype=np.float32)[LABELS[0]]
    product = operators.RULES["MatMul"]
    monkeypatch.setitem(operators.RULES, "MatMul", lambda a, b: product(a, b) + wrong)
    monkeypatch.setattr(search_copies, "_TOLERANCE", np.inf)
    rows = np.flatnonzero(LABELS[0] == LABELS)
    outcome = jaxdef.run(
        STRONG, opened(LINEAR, NHWC), IMAGES[rows], LABELS[rows], jaxdef.Linf(0.06)
    )
    assert outcome.success.any()
    assert outcome.success.tolist() == (least_margins(0.06)[rows] < 0).tolist()


def test_a_wrong_conversion_is_not_used(opened, monkeypatch):
    monkeypatch.setitem(operators.RULES, "Sin", operators.RULES["Tanh"])
    (path,) = copy_of(opened(linear(op.Sin(X)), NHWC)).paths
    assert not path.compiled and "differ from ONNX Runtime's" in path.reason


def test_a_quantised_graph_that_is_converted_roughly_gives_only_its_gradients(opened, monkeypatch):
    rounded = operators.RULES["Round"]
    monkeypatch.setitem(operators.RULES, "Round", lambda x: rounded(x) * 1.25)
    model = opened(linear(op.Round(op.Mul(X, 9.0))), NHWC)
    guided = copy_of(model).defense
    np.testing.assert_array_equal(scores_of(guided), scores_of(model))
    gradient = jax.grad(lambda x: guided(jax.random.key(0), x).scores[0, 0])(IMAGES[:1])
    np.testing.assert_allclose(gradient.ravel(), 9 * 1.25 * WEIGHTS[:, 0], rtol=1e-4)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (op.LpPool(X, kernel_shape=[1, 1]), "no rule for its operator LpPool"),
        (op.AveragePool(X, kernel_shape=[1, 1], dilations=[2, 2]), "AveragePool (it is dilated)"),
        (op.Add(X, op.RandomNormal(shape=[3], scale=1e-6)), "RandomNormal draws random numbers"),
    ],
)
def test_the_operator_that_stops_a_conversion_is_named(opened, graph, reason):
    model = opened(linear(graph), NHWC, opset=19)
    assert reason in copy_of(model).describe()[0]
    with pytest.raises(jaxdef.InputError, match=graph.operator.replace("Add", "RandomNormal")):
        jaxdef.run(STRONG, model, IMAGES, LABELS, jaxdef.Linf(EPS))


def evaluate(folder, model, *flags):
    np.savez(folder / "data.npz", x_test=IMAGES, y_test=LABELS)
    named = "--model", model, "--data", folder / "data.npz", "--out", folder / "run"
    main(["evaluate", *map(str, (*named, "--eps", EPS, *flags))])
    (examples,) = (folder / "run" / "adversarial").glob("*.npz")
    return np.load(examples)["success"]


@pytest.mark.slow
def test_the_command_attacks_an_unconverted_graph_by_queries(tmp_path):
    path = saved(tmp_path / "net.onnx", linear(op.LpPool(X, kernel_shape=[1, 1])), NHWC)
    flags = "--attacks", "auto", "--set", "auto.effort=quick", "auto.side_work=none"
    success = evaluate(tmp_path, path, *flags, "--queries", 2000, "--allow", "late-breaks")
    assert success.any() and not success[least_margins() > 0].any()
    assert "no rule for its operator LpPool" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_gradient_attacks_work_on_what_onnx_runtime_quantises(tmp_path, kind):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{X: IMAGES.transpose(0, 3, 1, 2)}])

        def get_next(self):
            return next(self.batches, None)

    identity = op.Relu(op.Conv(X, np.eye(3)[:, :, None, None], np.zeros(3)))
    paths = saved(tmp_path / "net.onnx", linear(channels_last(identity)), NCHW), tmp_path / "q.onnx"
    unsigned = dict.fromkeys(("weight_type", "activation_type"), quantization.QuantType.QUInt8)
    if kind == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        form = quantization.QuantFormat[kind]
        quantization.quantize_static(*paths, Calibration(), quant_format=form, **unsigned)
    outcome = jaxdef.run(STRONG, jaxdef.load(paths[1]), IMAGES, LABELS, jaxdef.Linf(EPS))
    clear = np.abs(least_margins()) > 0.4
    assert outcome.success[clear].tolist() == (least_margins()[clear] < 0).tolist()


def test_a_model_of_another_size_is_refused(opened):
    with pytest.raises(jaxdef.InputError, match=r"shape any×3×8×8, and fails on images of 6×5"):
        jaxdef.predict(opened(op.Flatten(X), ["n", 3, 8, 8]), IMAGES)


def test_a_model_that_is_no_classifier_is_refused(opened):
    with pytest.raises(jaxdef.InputError, match="one score for each class"):
        jaxdef.predict(opened(op.Relu(X), NHWC), IMAGES)


def test_an_operator_that_onnx_runtime_lacks_is_named(opened):
    with pytest.raises(jaxdef.InputError, match=r"cannot load .*Unheard"):
        opened(ms.Unheard(X), NHWC)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
WHOLE = model_of(LINEAR, NHWC).SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "Git LFS pointer"),
        (b"", "is damaged"),
        (b"<!DOCTYPE html>", "is damaged"),
        (WHOLE[:700], "is damaged"),
        (gzip.compress(WHOLE)[:700], "is damaged"),
        (None, "there is no file"),
    ],
    ids=["pointer", "empty", "page", "cut", "cut-gzip", "missing"],
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(jaxdef.InputError, match=message):
        jaxdef.load(tmp_path / "net.onnx")


def test_a_compressed_file_opens(tmp_path):
    (tmp_path / "net.onnx.gz").write_bytes(gzip.compress(WHOLE))
    np.testing.assert_allclose(scores_of(jaxdef.load(tmp_path / "net.onnx.gz")), LOGITS, atol=1e-4)


def with_side_file(folder, location, holder="initializer", **place):
    """A model in `folder` whose weights are at `location`. The side file is not written."""
    tensor = onnx.TensorProto(name="w", dims=[90, 4], data_type=FLOAT, data_location="EXTERNAL")
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    weights = "w" if holder == "initializer" else op.Constant(value=tensor)
    if holder == "branch":
        output = onnx.helper.make_tensor_value_info("c", FLOAT, None)
        copying = onnx.helper.make_node("Identity", ["w"], ["c"])
        branch = onnx.helper.make_graph([copying], "branch", [], [output], [tensor])
        weights = op.If(True, then_branch=branch, else_branch=branch)
    model = model_of(op.MatMul(op.Flatten(X), weights), NHWC)
    model.graph.initializer.extend([tensor] if holder == "initializer" else [])
    folder.mkdir(exist_ok=True)
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    return folder / "net.onnx"


@pytest.mark.parametrize("holder", ["initializer", "attribute", "branch"])
def test_side_files_are_read_from_the_models_folder_alone(tmp_path, monkeypatch, holder):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "w.bin").write_bytes(b"skip" + WEIGHTS.tobytes())
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    (folder / "up").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)  # ONNX Runtime would look here for the side file of a string.
    model = jaxdef.load(with_side_file(folder, "sub/w.bin", holder, offset=4))
    np.testing.assert_allclose(scores_of(model), LOGITS, atol=1e-4)
    assert b"w.bin" not in model._session.model.SerializeToString()
    for location in (tmp_path / "w.bin", "../w.bin", "sub/../../w.bin", "link.bin", "up/w.bin"):
        with pytest.raises(jaxdef.InputError, match="not a plain path inside its folder"):
            jaxdef.load(with_side_file(folder, location, holder))
    with pytest.raises(jaxdef.InputError, match="there is no such file"):
        jaxdef.load(with_side_file(folder, "w.bin", holder))


@pytest.mark.parametrize(
    ("content", "place", "message"),
    [
        (LFS_POINTER, {}, "Git LFS pointer"),
        (WEIGHTS.tobytes()[:-4], {}, "too short"),
        (WEIGHTS.tobytes(), {"offset": -4}, "too short"),
        (WEIGHTS.tobytes(), {"length": "many"}, "is damaged"),
    ],
    ids=["pointer", "cut", "offset", "length"],
)
def test_a_damaged_side_file_is_refused(tmp_path, content, place, message):
    (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(jaxdef.InputError, match=message):
        jaxdef.load(with_side_file(tmp_path, "w.bin", **place))


def test_the_cache_key_follows_the_side_file(tmp_path):
    def key_with(weights):
        (tmp_path / "w.bin").write_bytes(weights.tobytes())
        identity = Identity()
        key = identity.of(Behaviour(jaxdef.load(with_side_file(tmp_path, "w.bin")), IMAGES))
        assert not identity.unidentified
        return key

    assert key_with(WEIGHTS) == key_with(WEIGHTS) != key_with(np.nextafter(WEIGHTS, 9))


def test_a_defense_around_it_is_saved_and_opened_with_it(tmp_path, opened):
    model = opened(LINEAR, NHWC)
    odds = jaxdef.defenses.OddsDetector.fit(model, IMAGES, draws=2)
    jaxdef.save(tmp_path / "guard", jaxdef.defenses.Guard(model, odds, 1e9))
    guard = jaxdef.load(tmp_path / "guard", model=opened(LINEAR, NHWC))
    assert jaxdef.predict(guard, IMAGES).label.tolist() == LABELS.tolist()
    with pytest.raises(jaxdef.InputError, match="its weights differ"):
        jaxdef.load(tmp_path / "guard", model=opened(op.MatMul(op.Flatten(X), -WEIGHTS), NHWC))


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jaxdef.InputError, match=r"needs onnx; run pip install '\.\[onnx\]'"):
        jaxdef.load("net.onnx")


@pytest.mark.slow
def test_the_command_normalises_and_attacks_without_pytorch(tmp_path):
    path = saved(tmp_path / "My net.onnx", linear(op.Div(channels_last(X), 255.0)), NCHW)
    np.savez(tmp_path / "data.npz", x_test=IMAGES, y_test=LABELS)
    code = "import sys; from jaxdef.cli import main; main(); assert 'torch' not in sys.modules"
    flags = f"--eps {EPS} --attacks apgd-t --normalise 0 1/255".split()
    named = "--model", path, "--data", tmp_path / "data.npz", "--out", tmp_path / "run"
    subprocess.run([sys.executable, "-c", code, "evaluate", *named, *flags], check=True)
    (examples,) = (tmp_path / "run" / "adversarial").glob("*.npz")
    assert np.load(examples)["success"].tolist() == (least_margins() < 0).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_exporters_keep_the_modules_gradient(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    nn = torch.nn
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Hardswish(), nn.MaxPool2d(2)),
        *(nn.Flatten(2), nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True)),
        *(nn.Flatten(), nn.Linear(48, 4)),
    ).eval()
    batch = torch.tensor(IMAGES[:4]).permute(0, 3, 1, 2).contiguous()
    torch.onnx.export(module, (batch,), tmp_path / "net.onnx", dynamo=dynamo, verbose=False)
    copy = copy_of(jaxdef.load(tmp_path / "net.onnx"))
    assert largest_value(copy) == 8 * 6 * 5
    gradient = jax.jit(jax.grad(lambda x: copy.defense(jax.random.key(0), x).scores[:, 0].sum()))
    (expected,) = torch.autograd.grad(module(batch.requires_grad_())[:, 0].sum(), batch)
    np.testing.assert_allclose(gradient(IMAGES[:4]), expected.permute(0, 2, 3, 1), atol=1e-5)
