"""The checks behind `check_defense`: one for each kind of fault that defenses are prone to."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import ABSTAIN, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.stateful import fresh_memory, keeps_state, with_memory
from jaxdef.testing.functions import Trial, batch_independence, check_gradients, purity
from jaxdef.testing.suite import expect


def shapes(trial: Trial) -> None:
    """It returns a `Verdict` of the right shapes and types, for one image and for several."""
    for count in (1, len(trial.images)):
        verdict = trial.traced(count)
        expect(isinstance(verdict, Verdict), "it must return a Verdict; see Verdict.from_logits")
        label, scores, margins = (getattr(x, "shape", None) for x in verdict)
        expect(
            label == (count,) and jnp.issubdtype(verdict.label.dtype, jnp.signedinteger),
            f"the label must be a signed integer of shape ({count},), and its shape is {label}",
        )
        expect(
            scores and len(scores) == 2 and scores[0] == count and scores[1] > 1,
            f"the scores of {count} images have shape {scores}, and not ({count}, classes)",
        )
        expect(
            margins and len(margins) == 2 and margins[0] == count,
            f"the margins of {count} images have shape {margins}, and not ({count}, gates)",
        )


def finite(trial: Trial) -> None:
    """Its scores are finite, and its margins are not NaN."""
    for kind, verdict in trial.outputs.items():
        expect(np.isfinite(verdict.scores).all(), f"its scores are NaN or infinite on {kind}")
        expect(not np.isnan(verdict.margins).any(), f"its margins are NaN on {kind}")


def labels(trial: Trial) -> None:
    """Its labels are classes or abstentions, and agree with its scores and margins."""
    not_top: list[bool] = []
    for kind, (label, scores, margins) in trial.outputs.items():
        answers, rejects = label != ABSTAIN, (margins < 0).any(1)
        expect(
            ((label >= ABSTAIN) & (label < scores.shape[1])).all(),
            f"on {kind} it gives labels that are neither classes nor jaxdef.ABSTAIN, and these "
            "would count as successful attacks",
        )
        expect(
            (answers | rejects).all(),
            f"on {kind} it abstains where no margin is negative, so adaptive attacks cannot aim "
            "at that gate; abstain through verdict.gate(margin)",
        )
        expect(not (answers & rejects).any(), f"on {kind} it answers where a margin is negative")
        not_top += list((scores[np.arange(len(label)), label] < scores.max(1))[answers])
    expect(  # A majority of votes may now and then differ from the mean of the scores.
        sum(not_top) <= 0.1 * len(not_top),
        f"{sum(not_top)} of its {len(not_top)} labels are not the class with the highest score, "
        "so attacks on the scores would aim at another decision",
    )


def logits(trial: Trial) -> None:
    """Its scores are not probabilities. One-hot scores, as from a label-only model, pass."""
    scores = np.concatenate([verdict.scores for verdict in trial.outputs.values()])
    expect(
        not ((scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=1e-3))
        or np.isin(scores, (0, 1)).all(),
        "its scores are probabilities, whose gradients vanish; remove the softmax, or take logs",
    )


def _differentiated(verdict: Any) -> dict[str, Array]:
    """The numbers that attacks differentiate, by the names that messages give them."""
    scores = jnp.asarray(verdict.scores)
    gates = {f"the margin of gate {x}": y for x, y in enumerate(jnp.asarray(verdict.margins).T)}
    return {"the top score's lead": scores.max(-1) - scores.min(-1), **gates}


def _is_stateful(trial: Trial) -> bool:
    return keeps_state(jax.make_jaxpr(lambda *x: trial.function(*x))(trial.key, trial.images[:1]))


def gradients(trial: Trial) -> None:
    """The scores and each gate have gradients that an attack can follow."""
    unused = set()
    if _is_stateful(trial):  # Skip gates on the history, which are constant in a first query.
        margins = np.concatenate([verdict.margins for verdict in trial.outputs.values()])
        unused = {f"the margin of gate {x}" for x in np.flatnonzero((margins == margins[0]).all(0))}
    check_gradients(
        trial, lambda x: {k: v for k, v in _differentiated(x).items() if k not in unused}
    )


def state(trial: Trial) -> None:
    """A stateful defense's state can be carried, changes with queries, and holds no NaN."""
    if not _is_stateful(trial):
        return
    try:
        fresh = memory = fresh_memory(trial.function, trial.images.shape[1:])
    except InputError as error:
        raise AssertionError(str(error)) from error
    ask, changed = jax.jit(with_memory), False
    for image in (*trial.images, *trial.images):
        memory, verdict = ask(trial.function, trial.key, memory, image[None])
        changed |= not all(map(np.array_equal, memory, fresh))
        expect(not any(np.isnan(x).any() for x in memory), "its state holds NaN")
        expect(
            (verdict.label == ABSTAIN) == (verdict.margins < 0).any(),
            "on a later query its label and margins disagree; abstain through verdict.gate(margin)",
        )
    expect(changed, "no query changes its state; return the new one from step")


CHECKS = {
    check.__name__: check
    for check in (shapes, purity, finite, batch_independence, labels, logits, gradients, state)
}
