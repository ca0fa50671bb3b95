"""The L2 attack of Carlini and Wagner (2017)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.penalty import PenaltyAttack
from jaxdef.core.attack import Task


def _adam() -> Any:
    import optax  # Here, so that other attacks start without it.

    return optax.scale_by_adam()


class CW(PenaltyAttack, saved_as="cw"):
    """Carlini and Wagner's attack. It is minimal, and works in L2.

    It runs Adam on ‖x′ − x‖² + c·max(margin + κ, 0), with x′ = (tanh w + 1)/2 to stay in range.

    Unlike the authors' code, a success needs a margin of 10⁻⁴, so that it holds on another device.
    A value of c is abandoned for each image by itself, judged by the lowest loss of the last tenth
    of the steps.

    Args:
        steps: for each value of c.
        searches: values of c to try: ten times more until one succeeds, then by bisection.
        initial_constant: the first c.
        step_size: the solver's learning rate.
        confidence: κ, the margin by which an example must succeed.
        abort_early: leave a value of c once a tenth of the steps gains less than 0.01%.

    Example:
        >>> attack = jaxdef.attacks.CW(steps=20, searches=1, initial_constant=10.0, step_size=0.1)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L2())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks", 2017.
    """

    norms = ("l2",)

    def _new_solver(self, task: Task) -> Any:
        # The solver's state is w and Adam's moments. The factor keeps w finite at 0 and 1.
        w = jnp.arctanh((2 * task.image - 1) * 0.999999)
        return w, _adam().init(w)

    def _point(self, solver: Any) -> Array:
        return (jnp.tanh(solver[0]) + 1) / 2

    def _descend(self, task: Task, solver: Any, gradient: Array, step: Array) -> Any:
        w, moments = solver
        # The chain rule, from the gradient for x′ to that for w.
        update, moments = _adam().update(gradient * (1 - jnp.tanh(w) ** 2) / 2, moments)
        return w - self.step_size * update, moments
