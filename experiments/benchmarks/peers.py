"""The same attacks in Foolbox, ART, torchattacks, AutoAttack and RayS's authors' code."""

import dataclasses
import math
import sys
import types
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from experiments.benchmarks import tuning
from experiments.benchmarks.cases import INITIAL_CONSTANT, Case, Entry
from experiments.benchmarks.models import as_tensor, device, open_module
from experiments.benchmarks.script import torchattacks_suite

Attack = Callable[[Tensor, Tensor], Tensor]


def foolbox(case: Case, model: nn.Module, batch: Tensor) -> Attack:
    import foolbox as fb

    search = {
        "binary_search_steps": case.searches,
        "steps": case.steps,
        "initial_const": INITIAL_CONSTANT,
        "abort_early": False,
    }
    attack = {
        "pgd": lambda: fb.attacks.LinfPGD(rel_stepsize=0.25, steps=case.steps),
        "hsja": lambda: fb.attacks.HopSkipJumpAttack(steps=case.steps),
        "cw": lambda: fb.attacks.L2CarliniWagnerAttack(**search),
        "ead": lambda: fb.attacks.EADAttack(**search, regularization=1e-3),
        "deepfool": lambda: fb.attacks.L2DeepFoolAttack(steps=case.steps),
    }[case.attack]()
    wrapped = fb.PyTorchModel(model, (0, 1), device())
    eps = None if math.isinf(case.eps) else case.eps
    return lambda x, y: attack(wrapped, x, y, epsilons=eps)[1]


def art(case: Case, model: nn.Module, batch: Tensor) -> Attack:
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    loss = torch.nn.CrossEntropyLoss()
    classes = model(batch[:1]).shape[1]
    wrapped = PyTorchClassifier(model, loss, tuple(batch.shape[1:]), classes, clip_values=(0, 1))
    common = {"max_iter": case.steps, "batch_size": len(batch), "verbose": False}
    search = {"binary_search_steps": case.searches, "initial_const": INITIAL_CONSTANT, **common}
    attack = {
        "pgd": lambda: evasion.ProjectedGradientDescent(
            wrapped, eps=case.eps, eps_step=case.eps / 4, num_random_init=1, **common
        ),
        "apgd": lambda: evasion.AutoProjectedGradientDescent(
            wrapped,
            eps=case.eps,
            eps_step=2 * case.eps,
            nb_random_init=1,
            loss_type="cross_entropy",
            **common,
        ),
        "hsja": lambda: evasion.HopSkipJump(wrapped, **common),
        "cw": lambda: evasion.CarliniL2Method(wrapped, **search),
        "ead": lambda: evasion.ElasticNet(wrapped, **search),
        "deepfool": lambda: evasion.DeepFool(wrapped, epsilon=0.02, **common),
    }[case.attack]()
    return lambda x, y: torch.tensor(attack.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)


def torchattacks(case: Case, model: nn.Module, batch: Tensor) -> Attack:
    import torchattacks as ta

    return {
        "pgd": lambda: ta.PGD(model, case.eps, case.eps / 4, case.steps),
        "apgd": lambda: ta.APGD(model, eps=case.eps, steps=case.steps),
        "auto": lambda: torchattacks_suite(model, case.eps, batch),
        # It has no search for c, so it gets all the steps at one value.
        "cw": lambda: ta.CW(model, c=1, steps=case.steps * case.searches),
        "ead": lambda: ta.EADEN(
            model,
            binary_search_steps=case.searches,
            max_iterations=case.steps,
            abort_early=False,
            initial_const=INITIAL_CONSTANT,
        ),
        "deepfool": lambda: ta.DeepFool(model, case.steps),
    }[case.attack]()


def autoattack(case: Case, model: nn.Module, batch: Tensor) -> Attack:
    from autoattack import AutoAttack

    suite = AutoAttack(model, eps=case.eps, seed=0, verbose=False, device=device())
    return lambda x, y: suite.run_standard_evaluation(x, y, len(batch))


def _labels_only(model: nn.Module) -> types.SimpleNamespace:
    """RayS's authors' code asks for this, and assumes a GPU and a terminal."""
    if device() == "cpu":
        Tensor.cuda = lambda tensor: tensor
    sys.modules["pgbar"] = types.SimpleNamespace(progress_bar=lambda *_: None)
    return types.SimpleNamespace(predict_label=torch.no_grad()(lambda x: model(x).argmax(1)))


def rays(case: Case, model: nn.Module, batch: Tensor) -> Attack:
    """A batch at a time, with no early stop."""
    oracle = _labels_only(model)
    from RayS import RayS

    return lambda x, y: RayS(oracle, epsilon=case.eps)(x, y, query_limit=case.queries)[0]


def rays_single(case: Case, model: nn.Module, batch: Tensor) -> Attack:
    """An image at a time, stopping at its first success."""
    oracle = _labels_only(model)
    from RayS_Single import RayS

    def one(x: Tensor, y: Tensor) -> Tensor:
        found = RayS(oracle, epsilon=case.eps)(x[None], y[None], query_limit=case.queries)[0]
        return x[None] if found is None else found

    return lambda x, y: torch.cat([*map(one, x, y)])


_LIBRARIES = {x.__name__: x for x in (foolbox, art, torchattacks, autoattack, rays, rays_single)}


class _Counting(nn.Module):
    """No `Sequential`, whose parts ART would call one by one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.seen = module, 0

    def forward(self, x: Tensor) -> Tensor:
        self.seen += len(x)
        return self.module(x.float())  # ART may pass float64.


class Peer:
    def __init__(self, entry: Entry, images: np.ndarray) -> None:
        torch.manual_seed(0)
        np.random.seed(0)
        library, _, variant = entry.contestant.partition("-")
        module = open_module(entry.model)
        if variant:
            module = getattr(tuning, variant.replace("-", "_"))(module, as_tensor(images[:1]))
        self.model, self.build = _Counting(module).eval(), _LIBRARIES[library]
        self.case, self.batch = entry.case, entry.batch

    def _run(self, case: Case, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        x, y = as_tensor(images), torch.tensor(labels, dtype=torch.long, device=device())
        attack, self.model.seen = self.build(case, self.model, x[: self.batch]), 0
        size = len(x) if self.build is autoattack else self.batch  # It batches its own survivors.
        batches = [attack(*batch) for batch in zip(x.split(size), y.split(size), strict=True)]
        return torch.cat(batches).detach().permute(0, 2, 3, 1).cpu().numpy()

    def warm_up(self, images: np.ndarray, labels: np.ndarray) -> None:
        """One step on each size of batch, so that `torch.compile` has nothing left to do."""
        count = self.batch + len(images) % self.batch
        if self.case.attack == "pgd":
            self._run(dataclasses.replace(self.case, steps=1), images[:count], labels[:count])
            return
        for batch in as_tensor(images[:count]).split(self.batch):
            if self.case.queries:
                torch.no_grad()(self.model)(batch)
            else:
                self.model(batch.clone().requires_grad_()).sum().backward()

    def attack(self, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
        return self._run(self.case, images, labels), self.model.seen
