"""`perturb`'s `loss=`: goals whose loss is a user's function, and the check that it is used."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.wrapper import innermost
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted, Untargeted
from jaxdef.core.pytree import static

Loss = Callable[[Array, Array], Array]


class LossUse:
    """Records whether tracing an attack called the loss, and whether it differentiated it.

    So an attack that would ignore the loss can be refused, even a user's own.
    """

    called = differentiated = False

    def watch(self, value: Array) -> Array:
        """Return `value`, through an identity whose derivative rule notes that it was used."""
        self.called = True
        same = jax.custom_jvp(lambda x: x)

        @same.defjvp
        def _(values: Any, tangents: Any) -> Any:
            self.differentiated = True
            return values[0], tangents[0]

        return same(value)

    def check(self, attack: Attack) -> None:
        if not (self.differentiated if isinstance(attack, GradientAttack) else self.called):
            name = type(innermost(attack)).__name__
            raise InputError(
                f"{name} has an objective of its own, and would ignore the loss; leave the loss "
                "out, or use FGSM, BIM, PGD, MIM or APGDCE"
            )


def _evaluate(goal: Any, scores: Array, label: Array) -> Array:
    """Call the user's loss, and check that it returns one float."""
    value = goal.function(scores, label)
    if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise InputError(
            f"the loss returned {jnp.result_type(value)} of shape {jnp.shape(value)}; it is given "
            "one image's scores and label, and must return one float"
        )
    return goal.use.watch(jnp.asarray(value, jnp.float32))


class _Untargeted(Untargeted):
    given: Array
    function: Loss = static()
    use: LossUse = static()

    def loss(self, scores: Array) -> Array:
        return _evaluate(self, scores, self.given)


class _Targeted(Targeted):
    function: Loss = static()
    use: LossUse = static()

    def loss(self, scores: Array) -> Array:
        return _evaluate(self, scores, self.target)


def with_loss(goals: Goal, use: LossUse, loss: Loss, labels: Array) -> Goal:
    """The goals, with `loss` in place of their own. `labels` are the user's, and may be soft."""
    if isinstance(goals, Targeted):
        return _Targeted(goals.label, goals.target, loss, use)
    return _Untargeted(goals.label, labels, loss, use)
