"""The same attacks in Foolbox, ART, torchattacks and AutoAttack, on PyTorch."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from experiments.benchmarks.cases import INITIAL_CONSTANT, Case
from experiments.benchmarks.twins import Twin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 512 if DEVICE == "cuda" else 64

# jaxdef searches in full float32, so the peers do too.
torch.backends.cudnn.allow_tf32 = False
Attack = Callable[[Tensor, Tensor], Tensor]


def foolbox(case: Case, model: Twin, shape: tuple[int, ...]) -> Attack:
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
    wrapped = fb.PyTorchModel(model, (0, 1), DEVICE)
    eps = None if math.isinf(case.eps) else case.eps
    return lambda x, y: attack(wrapped, x, y, epsilons=eps)[1]


def art(case: Case, model: Twin, shape: tuple[int, ...]) -> Attack:
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    loss = torch.nn.CrossEntropyLoss()
    wrapped = PyTorchClassifier(model, loss, shape, 10, clip_values=(0, 1))
    common = {"max_iter": case.steps, "batch_size": BATCH, "verbose": False}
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


def torchattacks(case: Case, model: Twin, shape: tuple[int, ...]) -> Attack:
    import torchattacks as ta

    return {
        "pgd": lambda: ta.PGD(model, case.eps, case.eps / 4, case.steps),
        "apgd": lambda: ta.APGD(model, eps=case.eps, steps=case.steps),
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


def autoattack(case: Case, model: Twin, shape: tuple[int, ...]) -> Attack:
    from autoattack import AutoAttack

    suite = AutoAttack(model, eps=case.eps, seed=0, verbose=False, device=DEVICE)
    return lambda x, y: suite.run_standard_evaluation(x, y, BATCH)


_LIBRARIES = {build.__name__: build for build in (foolbox, art, torchattacks, autoattack)}


def open_twin(folder: Path, folded: bool) -> Twin:
    return Twin(dict(np.load(folder / "weights.npz")), folded).to(DEVICE).eval()


class Peer:
    def __init__(self, library: str, case: Case, folder: Path, folded: bool) -> None:
        torch.manual_seed(0)
        np.random.seed(0)
        self.model = open_twin(folder, folded)
        self.build = _LIBRARIES[library]
        self.case = case

    def _tensor(self, images: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(images.transpose(0, 3, 1, 2)), device=DEVICE)

    def warm_up(self, images: np.ndarray) -> None:
        for _ in range(4):
            self.model(self._tensor(images[:BATCH]).requires_grad_()).sum().backward()

    def attack(self, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
        x, y = self._tensor(images), torch.tensor(labels, dtype=torch.long, device=DEVICE)
        attack, self.model.seen = self.build(self.case, self.model, tuple(x.shape[1:])), 0
        size = len(x) if self.build is autoattack else BATCH  # It batches its own survivors.
        batches = [attack(*batch) for batch in zip(x.split(size), y.split(size), strict=True)]
        return torch.cat(batches).detach().permute(0, 2, 3, 1).cpu().numpy(), self.model.seen

    def labels(self, images: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            logits = [self.model(batch) for batch in self._tensor(images).split(BATCH)]
        return torch.cat(logits).argmax(1).cpu().numpy()
