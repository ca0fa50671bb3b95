"""What an attack declares about itself, so that the engine never guesses from its field names."""

import dataclasses
from typing import Any, Literal, Self

GradientSource = Literal["none", "exact", "unknown", "adapted", "surrogate"]


@dataclasses.dataclass(frozen=True)
class Traits:
    """The facts about an attack that the engine uses to schedule it and to check its results.

    An attack returns these from its `traits` method. The defaults are safe, so most attacks of your
    own need not declare any. The names of an attack's own fields mean nothing to the engine.

    Args:
        gradient: whose gradient the attack follows. `none` is for an attack that only queries.
            `exact` is the model's own, so that a model without one is refused before the search.
            `unknown`, the default for your own gradient attack, may be anything, so nothing is
            refused in advance. `adapted` is the model's with substitutes for the parts that have
            none. `surrogate` is another model's.
        draws: how many draws of a random defense each gradient is averaged over. If it is 1, `run`
            adds the averaging.
        images_per_lane: how many images one step passes through the model. The engine runs fewer
            lanes for an attack with many, to stay within memory.
        run_steps: the steps before the attack ends or restarts, if known. The engine does not
            compile a narrower batch for the last images of a short attack.
        queries: the most queries for one image; 0 for a gradient attack.
        needs_start: whether it can do nothing until some query has met the goal. Images where none
            does are reported, because their failure says little about the defense.
        trusts_single_answers: whether it believes every answer, so that a random defense can
            mislead it. A run on such a defense then warns.
        pushes_to_radius: whether it may lengthen its example to the threat's radius, so that the
            distance is not the least that it found.
        geometry: for an attack that moves in a way of its own and only then projects onto the
            threat, a phrase that follows "searches", such as "over squares of one colour". A run
            within a threat of your own quotes it in a warning.
        reads_region: whether a query attack keeps to `Task.region` by itself. If not, a `Masked`
            threat shows it only the region's pixels, packed into a smaller image.

    Example:
        >>> class Crops(jaxdef.attacks.FGSM):
        ...     def traits(self):
        ...         return super().traits().replace(gradient="exact", images_per_lane=5)
        >>> Crops().traits().needs_gradient
        True
    """

    gradient: GradientSource = "none"
    draws: int = 1
    images_per_lane: int = 1
    run_steps: int | None = None
    queries: int = 0
    needs_start: bool = False
    trusts_single_answers: bool = False
    pushes_to_radius: bool = False
    geometry: str | None = None
    reads_region: bool = False

    @property
    def needs_gradient(self) -> bool:
        """Whether the attack is certain to fail on a model that has no gradient."""
        return self.gradient == "exact"

    @property
    def differentiates_model(self) -> bool:
        """Whether its gradients pass through the model, so that a better one would help it."""
        return self.gradient in ("exact", "unknown", "adapted")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some traits changed.

        Args:
            **changes: the new values, by name.

        Returns:
            The copy.
        """
        return dataclasses.replace(self, **changes)
