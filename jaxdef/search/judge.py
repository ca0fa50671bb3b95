"""The judge: the one source of verdicts.

A search runs on an optimised copy of the model, and may be wrong about what it has found. The
judge holds the model as the user gave it, and asks it in float32 under random keys that no attack
sees. Its questions are not counted among an attack's queries.

With `survive`, each image is first saved and opened by Pillow. That holds for the clean images too,
so a mistake that compression alone causes is a clean mistake, and no success of an attack.
"""

import dataclasses
import hashlib
from functools import cached_property, partial

import jax
import numpy as np

from jaxdef.adapters.access import gives_scores
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.pytorch import (
    COSTLY,
    Inspection,
    inspect_modules,
    is_wrapped_module,
    with_shared_draws,
)
from jaxdef.compiler import saved
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal
from jaxdef.core.images import to_float
from jaxdef.core.jpeg import check_channels
from jaxdef.core.threats import Threat
from jaxdef.search.geometry import contained, distances
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.settings import Settings

_INSPECTED_IMAGES = 3
# The test for randomness asks this many questions again, under other keys.
_REPEATS = 16
# It bisects towards this many points on a decision boundary. So many halvings leave a point within
# a little noise of the boundary, and far from rounding errors.
_BOUNDARY_POINTS, _HALVINGS = 4, 12
# Under a random defense, an example's severity is the mean over this many draws.
_SEVERITY_DRAWS = 16
# A PyTorch module's draws are slow, so they end early for an example that has failed on this many.
_DRAWS_TO_GIVE_UP = 4
# An answer's severity: the true class, any other that misses the goal (such as an abstention), or
# a success. In a mean over the draws, one success outweighs any number of abstentions.
CORRECT, OTHER, BROKEN = 0.0, 0.5 / _SEVERITY_DRAWS, 1.0


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the rows below `count`, evenly spaced, since data may be sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _agree(first: Verdict, second: Verdict) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.allclose(a, b, 1e-4, 1e-4, equal_nan=True) for a, b in pairs)


def _rows(verdict: Verdict, numbers: np.ndarray) -> Verdict:
    return jax.tree.map(lambda leaf: leaf[numbers], verdict)


@partial(saved, effort="brief")
def margins_of(goals: Goal, scores: jax.Array) -> jax.Array:
    """How far each row of scores is from its goal."""
    return jax.vmap(lambda goal, row: goal.margin(row))(goals, scores)


@dataclasses.dataclass(frozen=True, eq=False)
class Judge:
    """A model as given, with the clean images and the attacker's goal for each.

    What it learns of the clean images is asked on first use and then kept, so attacks that share
    a judge share those questions.
    """

    defense: Defense
    images: np.ndarray
    goals: Goal
    settings: Settings
    first: int = 0
    """The number of the first image, if these are one chunk of many. Keys follow from it."""
    total: int | None = None
    """The number of images in all of those chunks."""
    random_on: np.ndarray | None = None
    """Images on which the model was seen to be random, if it is not so on every image."""

    def __post_init__(self) -> None:
        if self.settings.survive:
            check_channels(self.images.shape[1:])

    def compressed(self, images: np.ndarray, numbers: np.ndarray | None = None) -> np.ndarray:
        """The images as the model gets them. Rows that are not among `numbers` may be blank."""
        if (codec := self.settings.codec) is None:
            return images
        rows = slice(None) if numbers is None else numbers
        decoded = np.zeros(images.shape, np.uint8)
        decoded[rows] = codec.with_pillow(images[rows])
        return decoded

    @property
    def uncompressed(self) -> "Judge":
        """A judge that shows the model images as they are, for checks of the model itself."""
        return self._without_codec if self.settings.survive else self

    @cached_property
    def _without_codec(self) -> "Judge":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, survive=None))

    def verdicts(
        self,
        images: np.ndarray,
        stream: Stream,
        numbers: np.ndarray | None = None,
        draw: int = 0,
        *,
        narrow: bool = False,
    ) -> Verdict:
        """The defense's answers for `images[numbers]`, under the keys of a stream's `draw`.

        Batches are padded to the same width, so every answer comes from one compiled program. With
        `narrow`, a PyTorch module gets a batch that only just holds the images. That saves time if
        they are few, but the module may round differently.
        """
        key = stream_key(self.settings.seed, stream)
        if draw:
            key = jax.random.fold_in(key, draw)
        batch_size, like = self.settings.batch_size, self.images
        if narrow and self.has_module:
            like = like[: len(images if numbers is None else numbers)]
        shown = self.compressed(images, numbers)
        return map_images(
            self.defense, shown, key, batch_size, numbers, like=like, first=self.first
        )

    def transferred(
        self, examples: np.ndarray, threat: Threat, stream: Stream = Stream.JUDGE
    ) -> Verdict:
        """The answers for examples that were made elsewhere. Any outside the threat is refused."""
        examples = to_float(examples)
        threat._check_fits(self.images.shape[1:])
        distance = distances(threat, self.images, examples)
        if not threat.allows(distance.max()):
            note = "; with survive, it is rounded to 8 bits first" if self.settings.survive else ""
            raise InputError(
                f"example {distance.argmax()} is {distance.max():.4g} from its image, beyond the "
                f"radius of {threat.eps:.4g}{note}"
            )
        if not threat._is_built_in:
            inside = contained(threat, self.images, examples)
            if not inside.all():
                raise InputError(
                    f"example {inside.argmin()} is outside {threat}: its projection moves it"
                )
        return self.verdicts(examples, stream)

    @cached_property
    def has_scores(self) -> bool:
        """Whether the model gives scores, and not only labels."""
        return gives_scores(self.defense)

    @cached_property
    def has_module(self) -> bool:
        """Whether the model is a PyTorch module, or holds one."""
        return any(map(is_wrapped_module, hosted_parts(self.defense)))

    @cached_property
    def inspection(self) -> Inspection:
        """What the model's PyTorch modules do that hinders an attack, and surrogates for them."""
        if self.random_on is not None:
            return inspect_modules(self.defense, self.random_on, known_to_draw=True)
        return inspect_modules(self.defense, to_float(self.images[:_INSPECTED_IMAGES]))

    @cached_property
    def is_costly(self) -> bool:
        """Whether it holds a module, such as a purifier, that is too slow to ask needlessly."""
        return self.has_module and self.inspection.forward_cost >= COSTLY

    @cached_property
    def clean(self) -> Verdict:
        """The defense's answers for the clean images."""
        return self.verdicts(self.images, Stream.CLEAN)

    @property
    def uncompressed_labels(self) -> np.ndarray | None:
        """With `survive`, the defense's labels for the clean images before they are compressed."""
        return np.asarray(self.uncompressed.clean.label) if self.settings.survive else None

    @cached_property
    def is_random(self) -> bool:
        """Whether other keys change any label, score or margin."""
        if self.random_on is not None:
            return True
        if self.settings.survive:  # Compression would keep the bisection below off the boundary.
            return self.uncompressed.is_random
        clean = self.clean
        labels = np.asarray(clean.label)
        numbers = np.arange(_REPEATS) % len(labels)
        if not _agree(self.verdicts(self.images[numbers], Stream.REPEAT), _rows(clean, numbers)):
            return True
        # Labels and counts of votes hide noise, except next to a decision boundary.
        scores = np.asarray(clean.scores[:_REPEATS])
        is_coarse = not self.has_scores or 2 * len(np.unique(scores)) < scores.size
        if not is_coarse or (labels == labels[0]).all():
            return False
        points = self._near_boundary(labels)
        numbers = np.arange(_REPEATS) % len(points)
        repeated = self.verdicts(points[numbers], Stream.REPEAT, narrow=True)
        return not _agree(repeated, _rows(repeated, numbers))

    def answered_at_random(self, images: np.ndarray) -> np.ndarray:
        """Among a few of `images`, the numbers of those whose verdict differs between two draws."""
        numbers = spread(len(images), _REPEATS // 2 if self.is_costly else _REPEATS)
        one, other = (self.verdicts(images, Stream.REPEAT, numbers, x, narrow=True) for x in (1, 2))
        rows = np.arange(len(numbers))[:, None]
        return numbers[[not _agree(_rows(one, row), _rows(other, row)) for row in rows]]

    def _near_boundary(self, labels: np.ndarray) -> np.ndarray:
        """Bisect between the first image and a few that got another label."""
        far = to_float(self.images[np.flatnonzero(labels != labels[0])[:_BOUNDARY_POINTS]])
        near = to_float(self.images[np.zeros(len(far), int)])
        for draw in range(1, _HALVINGS + 1):
            middle = (near + far) / 2
            same = self.verdicts(middle, Stream.REPEAT, draw=draw, narrow=True).label == labels[0]
            near[same], far[~same] = middle[same], middle[~same]
        return near

    @cached_property
    def open(self) -> np.ndarray:
        """The numbers of the images to attack: those whose goal is not met when they are clean.

        Under a random defense that is all of them, since a clean mistake may be a chance draw.
        """
        met = np.asarray(self.goals.achieved(self.clean.label))
        return np.flatnonzero(self.is_random | ~met)

    def severity(self, prediction: np.ndarray) -> np.ndarray:
        """How bad each image's answer is for the defense: `CORRECT`, `OTHER` or `BROKEN`."""
        short_of_goal = np.where(prediction == self.goals.label, CORRECT, OTHER)
        return np.where(self.goals.achieved(prediction), BROKEN, short_of_goal)

    def mean_severity(self, examples: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The severity of `examples[numbers]` under a random defense, averaged over draws.

        The draws are neither the attack's nor those of the final verdict. Choosing among examples
        by the final draw would count chance successes. The model is asked once about each example.
        """
        known = self._known_severities
        keys = {x: (x, hashlib.sha256(to_float(examples[x]).tobytes()).digest()) for x in numbers}
        new = np.array([x for x, key in keys.items() if key not in known], int)
        known.update(zip((keys[x] for x in new), self._trial_draws(examples, new), strict=True))
        return np.array([known[keys[x]] for x in numbers])

    @cached_property
    def _known_severities(self) -> dict[tuple[int, bytes], float]:
        """By an image's number and the digest of its example."""
        return {}

    def _trial_draws(self, examples: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """`mean_severity`, afresh. Images may share a module's draws, so that it takes batches."""
        batched = dataclasses.replace(self, defense=with_shared_draws(self.defense))
        total, prediction = np.zeros(len(self.images)), np.array(self.goals.label)
        asked = numbers
        for draw in range(1, _SEVERITY_DRAWS + 1):
            if not len(asked):
                break
            verdict = batched.verdicts(examples, Stream.REPEAT, asked, draw, narrow=True)
            prediction[asked] = verdict.label
            total[asked] += self.severity(prediction)[asked]
            if draw == _DRAWS_TO_GIVE_UP and self.has_module:
                asked = asked[total[asked] > CORRECT]
        return total[numbers] / _SEVERITY_DRAWS

    def resubmitted(self, examples: np.ndarray, success: np.ndarray, times: int) -> np.ndarray:
        """Whether each example meets its goal in any of `times` submissions to a random defense.

        `success` is the result of the first, which is the final verdict.
        """
        success, prediction = np.array(success), np.array(self.goals.label)
        for draw in range(1, times):
            if len(left := np.flatnonzero(~success)):
                verdict = self.verdicts(examples, Stream.JUDGE, left, draw, narrow=True)
                prediction[left] = verdict.label
                success |= np.asarray(self.goals.achieved(prediction))
        return success
