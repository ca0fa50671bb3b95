"""The fast gradient sign method (Goodfellow et al., 2015)."""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import GradientAttack, Objective, Probe, Task


class FGSM(GradientAttack, saved_as="fgsm"):
    """The fast gradient sign method: one step of the whole radius, x′ = x + ε·sign ∇L(x).

    In L2 it steps along the unit gradient. L is the log-odds of success, whose gradient points the
    way of the paper's cross-entropy and does not vanish on a confident model.

    Example:
        >>> attack = jaxdef.attacks.FGSM()
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", 2015.
    """

    def init(self, key: Array, task: Task) -> Array:
        return task.image

    def step(self, objective: Objective, state: Array) -> tuple[Array, Probe]:
        task, probe = objective.task, objective.probe(state)
        return task.project(state + task.threat.eps * task.threat.ascent(probe.gradient)), probe

    def done(self, task: Task, state: Array) -> Array:
        return jnp.array(True)

    def result(self, task: Task, state: Array) -> Array:
        return state
