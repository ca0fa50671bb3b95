"""Each family of published classifiers, in a tiny configuration with random weights."""

import numpy as np
import pytest

from jaxdef.adapters import as_defense

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
TIMM = {
    "resnet10t": {"channels": (8, 8, 16, 16)},
    "wide_resnet50_2": {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8)},
    "seresnext26d_32x4d": {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 16)},
    "resnetv2_50d_gn": {"layers": (1, 1), "channels": (128, 128)},
    "densenet121": {"growth_rate": 4, "block_config": (2, 2)},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {"pad_type": "same"},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)},
    "regnety_002": {},
    "test_nfnet": {},
    "vit_tiny_patch16_224": VIT,
    "deit_tiny_distilled_patch16_224": VIT,
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
}
TORCHVISION = {
    "resnet": lambda m: m.ResNet(m.resnet.BasicBlock, [1, 1, 1, 1], 5),
    "vgg": lambda m: torch.nn.Sequential(
        m.vgg.make_layers([8, "M", 8, "M"], True), torch.nn.AdaptiveAvgPool2d(7), torch.nn.Flatten()
    ),
    "densenet": lambda m: m.DenseNet(4, (2, 2), 8, num_classes=5),
    "mobilenet": lambda m: m.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]),
    "efficientnet": lambda m: m.EfficientNet([m.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 2)], 0.2),
    "shufflenet": lambda m: m.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 16], 5),
    "inception": lambda m: torch.nn.Sequential(m.inception.InceptionA(3, 4), torch.nn.Flatten()),
    "squeezenet": lambda m: m.squeezenet1_1(num_classes=5),
    "convnext": lambda m: m.ConvNeXt(
        [m.convnext.CNBlockConfig(8, 16, 1), m.convnext.CNBlockConfig(16, None, 1)]
    ),
    "vit": lambda m: m.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5),
    "swin": lambda m: m.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [3, 3], num_classes=5),
    "swin_v2": lambda m: m.SwinTransformer(
        [4, 4], 8, [2], [2], [4, 4], block=m.swin_transformer.SwinTransformerBlockV2
    ),
}
ENCODER = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_attention_heads": 2}
TRANSFORMERS = {
    "ViT": ENCODER | {"num_hidden_layers": 2, "intermediate_size": 32},
    "Beit": ENCODER | {"num_hidden_layers": 1, "use_relative_position_bias": True},
    "Dinov2": ENCODER | {"num_hidden_layers": 1, "image_size": 48},
    "Swin": {
        "image_size": 32,
        "embed_dim": 8,
        "depths": [2, 2],
        "num_heads": [1, 2],
        "window_size": 4,
    },
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
}


def randomised(module):
    """Layers that start at zero would hide their branches, and fresh statistics a wrong norm."""
    with torch.no_grad():
        for name, x in module.state_dict(keep_vars=True).items():
            if isinstance(x, torch.nn.Parameter) and x.ndim > 1 and name.endswith("weight"):
                x.normal_(0, x[0].numel() ** -0.5)
            elif isinstance(x, torch.nn.Parameter) or "running_" in name:
                x += 0.3 * torch.rand_like(x)
    return module


def assert_compiles_correctly(build):
    """A far tighter comparison than verification's, with its float32 program."""
    from jaxdef.adapters.pytorch.verification import _EXACT, _run_compiled, trial_inputs

    torch.manual_seed(0)
    module = randomised(build())
    copy = as_defense(module).compiled((32, 32, 3))
    images = torch.rand(len(trial_inputs((32, 32, 3))), 3, 32, 32, requires_grad=True)
    logits = module.eval()(images)
    logits = getattr(logits, "logits", logits)
    weights = torch.randn_like(logits)
    gradient = torch.autograd.grad(logits, images, weights)[0].permute(0, 2, 3, 1)

    inputs = images.detach().permute(0, 2, 3, 1).numpy()
    found = _run_compiled(_EXACT, copy, inputs, weights.numpy())[:2]
    for ours, theirs in zip(found, (logits.detach().numpy(), gradient.numpy()), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    timm = pytest.importorskip("timm")
    assert_compiles_correctly(lambda: timm.create_model(name, num_classes=5, **TIMM[name]))


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    models = pytest.importorskip("torchvision.models")
    assert_compiles_correctly(lambda: TORCHVISION[name](models))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(num_labels=5, **TRANSFORMERS[name])
    assert_compiles_correctly(
        lambda: getattr(transformers, f"{name}ForImageClassification")(config)
    )


@pytest.mark.parametrize(
    ("name", "options", "layer", "channels_last"),
    [
        ("swin_tiny_patch4_window7_224", SWIN, "layers.0", True),
        ("swin_tiny_patch4_window7_224", SWIN, "patch_embed", True),
        ("convnext_tiny", {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)}, "stages.0", False),
    ],
)
def test_maps_come_out_channels_last_though_their_shape_is_a_cube(
    name, options, layer, channels_last
):
    torch.manual_seed(0)
    module, seen = pytest.importorskip("timm").create_model(name, **options).eval(), []
    images = torch.rand(2, 32, 32, 3)
    found = as_defense(module).compiled((32, 32, 3)).layer_outputs(images.numpy())[layer]
    module.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[2].detach()))
    module(images.permute(0, 3, 1, 2))
    assert found.shape == (2, 8, 8, 8)
    expected = seen[0] if channels_last else seen[0].permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected, atol=1e-4)
