"""Abstaining when members disagree: the heart of BUZZ."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import as_defense
from jaxdef.core.defense import ABSTAIN, Verdict
from jaxdef.core.pytree import require_range
from jaxdef.defenses.committee import Committee
from jaxdef.defenses.early_exit import label_if


class Vote(Committee, saved_as="vote"):
    """Each member casts its label, and the vote abstains unless one class has `threshold` votes.

    This is BUZZ's vote; over untransformed networks of different architectures it is the paper's
    "Liu" baseline. The scores are the voters' mean log-probabilities, which also break ties. To
    find the margin, the members are ranked by the winning class's lead over their next best class.
    The margin is that lead in the member of rank `threshold`, whose vote is the deciding one.

    Args:
        members: Models with the same classes. One that abstains casts no vote.
        threshold: The votes that the leading class needs. By default every voter must agree.
        voters: Draw this many members afresh for each image. By default all vote.

    Example:
        >>> contrary = lambda x: -model(jax.random.key(0), x).scores
        >>> vote = jaxdef.defenses.Vote([model, model, contrary])
        >>> bool((jaxdef.predict(vote, images).label == jaxdef.ABSTAIN).all())
        True
        >>> bool((jaxdef.predict(vote.replace(threshold=2), images).label == jaxdef.ABSTAIN).any())
        False

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplement, C.
    """

    threshold: int | None = None
    voters: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "voters", low=1, high=len(self.members))
        require_range(self, "threshold", low=1, high=self.voters or len(self.members))

    def _voting(self, key: Array, images: int) -> Array:
        """A mask of shape (members, images): who votes on each image."""
        shape = len(self.members), images
        if self.voters is None:
            return jnp.ones(shape, bool)
        return jax.random.uniform(key, shape).argsort(0) < self.voters

    def _label_of(self, key: Array, image: Array) -> Array:
        """The label alone. A unanimous vote asks no more members after the first disagreement."""
        if self.threshold is not None or len(self.members) < 3 or not self._may_skip_members():
            return super()._label_of(key, image)
        poll_key, draw_key = jax.random.split(key)
        keys, voting = jax.random.split(poll_key, len(self.members)), self._voting(draw_key, 1)
        label, started = jnp.int32(ABSTAIN), jnp.array(False)
        for number, member in enumerate(map(as_defense, self.members)):
            wanted = voting[number, 0] & ~(started & (label == ABSTAIN))
            if self.voters is None and number < 2:  # Nearly every image needs these.
                own = member._label_of(keys[number], image)
            else:
                own = label_if(wanted, member, keys[number], image)
            label = jnp.where(wanted, jnp.where(started & (own != label), ABSTAIN, own), label)
            started |= wanted
        return label

    def __call__(self, key: Array, images: Array) -> Verdict:
        poll_key, draw_key = jax.random.split(key)
        labels, scores, gates = self._poll(poll_key, images)
        chex.assert_equal_shape_prefix([labels, scores, gates], 2)
        voters = len(self.members) if self.voters is None else self.voters
        needed = voters if self.threshold is None else self.threshold
        voting = self._voting(draw_key, len(images))

        # The winner has the most votes, and of those the highest mean score.
        votes = jax.nn.one_hot(jnp.where(voting, labels, ABSTAIN), scores.shape[-1]).sum(0)
        mean_scores = jnp.sum(jax.nn.log_softmax(scores), 0, where=voting[..., None]) / voters
        winner = jnp.where(votes == votes.max(-1, keepdims=True), mean_scores, -jnp.inf).argmax(-1)

        # A member supports the winner by its lead there, or by its own gate's margin if that is
        # smaller. The vote's margin is the support of the last member that it needs.
        is_winner = jax.nn.one_hot(winner, scores.shape[-1], dtype=bool)
        leads = scores.sum(-1, where=is_winner) - scores.max(-1, where=~is_winner, initial=-jnp.inf)
        leads = jnp.minimum(leads, gates.min(-1, initial=jnp.inf))
        margin = jnp.sort(jnp.where(voting, leads, -jnp.inf), 0)[len(self.members) - needed]
        label = jnp.where(votes.max(-1) >= needed, winner, ABSTAIN)
        return Verdict(label, mean_scores, margin[:, None])
