"""`Adaptive` on PyTorch modules whose gradient is cut."""

import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.testing.toy import toy_problem

torch = pytest.importorskip("torch")
TOY, IMAGES, LABELS = toy_problem(8)


class Defended(torch.nn.Module):
    def __init__(self, defend):
        super().__init__()
        self.layer, self.defend = torch.nn.Linear(48, 4, bias=False), defend
        self.layer.weight.data = torch.tensor(np.asarray(TOY.weights).T)

    def forward(self, x):
        return self.defend(lambda y: self.layer(y.permute(0, 2, 3, 1).flatten(1) - 0.5), x)


def in_numpy(network, x):
    return network(torch.from_numpy(np.round(x.detach().numpy() * 64) / 64))


def rounded_without_grad(network, x):
    with torch.no_grad():
        x = torch.round(x * 64) / 64
    return network(x)


def vote_behind_numpy(network, x):
    votes = torch.stack([in_numpy(network, x + shift).argmax(1) for shift in (-0.01, 0, 0.01)])
    return torch.nn.functional.one_hot(votes, 4).float().mean(0)


@pytest.mark.parametrize("defend", [in_numpy, rounded_without_grad, vote_behind_numpy])
def test_adaptive_breaks_a_module_that_gives_no_gradient(defend):
    module, base = Defended(defend).eval(), attacks.BIM(steps=10)
    outcome = jaxdef.run(attacks.Adaptive(base=base), module, IMAGES, LABELS, Linf(0.1))
    assert (outcome.clean_prediction == LABELS).mean() > 0.5 and outcome.success.all()
