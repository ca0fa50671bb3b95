"""A linear model of four classes, whose robust accuracy has a closed form."""

import numpy as np
import pytest

import jaxdef

_GENERATOR = np.random.default_rng(0)
SHAPE, CLASSES = (4, 4, 3), 4
# Each class is a template with noise, so the model is right on most images and not on all.
_TEMPLATES = _GENERATOR.uniform(-0.1, 0.1, (CLASSES, *SHAPE)) + np.array([0.45, 0.5, 0.55])
LABELS = np.arange(400) % CLASSES
IMAGES = np.float32(_TEMPLATES[LABELS] + _GENERATOR.uniform(-0.25, 0.25, (400, *SHAPE)))
WEIGHTS = np.float32(_TEMPLATES.reshape(CLASSES, -1).T)
BIAS = -(WEIGHTS**2).sum(0) / 2
THREAT = jaxdef.Linf(0.03)


def logits(images):
    return images.reshape(len(images), -1) @ WEIGHTS + BIAS


def robust(count, eps=THREAT.eps):
    """Whether each image stays correct under the worst change. No pixel is near 0 or 1."""
    scores, labels = logits(IMAGES[:count]), LABELS[:count]
    leads = scores[np.arange(count), labels, None] - scores
    reach = eps * np.abs(WEIGHTS.T[labels, None] - WEIGHTS.T).sum(-1)
    return (leads - reach >= 0).all(1)


def run(attack, model, count=32, threat=THREAT, **options):
    return jaxdef.run(attack, model, IMAGES[:count], LABELS[:count], threat, **options)


def judge(model, count=400, labels=LABELS, **options):
    """Runs the checks of the set-up, and no search."""
    images = IMAGES[:count]
    return jaxdef.judge(model, images, labels[:count], images, THREAT, **options)


def kinds(outcome):
    return {x.kind: x.handling for x in outcome.diagnostics}


def refusal(function, *arguments, **options):
    with pytest.raises(jaxdef.InputError) as caught:
        function(*arguments, **options)
    return caught.value.diagnostic


def module(forward):
    """A PyTorch module that computes `forward(torch, logits, images)`, on NHWC images."""
    torch = pytest.importorskip("torch")

    class Mine(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(*WEIGHTS.shape)
            self.head.load_state_dict(
                {"weight": torch.tensor(WEIGHTS.T), "bias": torch.tensor(BIAS)}
            )

        def forward(self, images):
            return forward(torch, lambda x: self.head(x.flatten(1)), images.permute(0, 2, 3, 1))

    return Mine().eval()
