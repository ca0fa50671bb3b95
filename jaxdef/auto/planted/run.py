"""Plants a break near each of a few images, verifies it, and runs the attack on the result."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.pytorch import is_wrapped_module, module_in
from jaxdef.auto.planted.in_jax import JaxLayers
from jaxdef.auto.planted.readout import LastLayers, LayerValues, Readout, can_separate, fit_readout
from jaxdef.compiler import saved
from jaxdef.core.defense import Defense
from jaxdef.core.eight_bit import onto_grid
from jaxdef.core.errors import cause_of
from jaxdef.core.goals import Untargeted
from jaxdef.core.images import to_float
from jaxdef.core.output.progress import say
from jaxdef.core.pytree import as_arrays
from jaxdef.core.runtime.backend import on_cpu
from jaxdef.core.runtime.threads import rehearse
from jaxdef.core.threats import Threat
from jaxdef.diagnostics.corrections import correct_search
from jaxdef.search.conclusive import FEWEST_PLANTED, AttackTest
from jaxdef.search.geometry import confine
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.schedule import can_rehearse

# The images, and the points for each. A model that runs in PyTorch gets fewer, since one forward
# pass of a purifier may cost as much as hundreds of its network's.
_SIZE, _HOSTED_SIZE = (8, 40), (6, 16)
# Under a random defense, the planted point's features and each verdict take this many draws.
_DRAWS = 8
# A planted break counts if both it and its clean image get their class in this share of the draws.
_RELIABLE = 0.75
# The test costs about as much as a fifth of this many gradient steps. After a shorter run it is
# skipped, unless the model's gradient is cut.
_FEWEST_STEPS = 4000
# A sound gradient finds planted breaks within this many steps. On images of up to this many values,
# those steps take less time in a brief program than XLA takes to compile a hot one.
_BRIEF_STEPS, _MOST_BRIEF_VALUES = 128, 1 << 12


@partial(saved, effort="brief", static=1)
def _into_ball(eight_bit: bool, threat: Threat, image: Array, noise: Array, kept: Array) -> Array:
    """Project each row of long `noise` to a corner, and keep a share of each pixel's change."""

    def one(noise: Array, kept: Array) -> Array:
        point = image + kept * (threat.project(image, image + noise + jnp.sign(noise)) - image)
        return confine(threat, image, onto_grid(threat, image, point) if eight_bit else point)

    return jax.vmap(one)(noise, kept)


def _draw_points(problem: Problem, images: np.ndarray, count: int) -> np.ndarray:
    """Each image's points: itself, then random ones in the ball, and corners as the later half."""
    generator, shape = np.random.default_rng(problem.settings.seed), (count, *images.shape[1:])
    eight_bit, threat, points = bool(problem.settings.eight_bit), as_arrays(problem.threat), []
    for image in images:
        noise = generator.standard_normal(shape, np.float32)
        kept = generator.random(shape, np.float32)
        kept[0], kept[count // 2 :] = 0, 1
        points.append(_into_ball(eight_bit, threat, image, noise, kept))
    return np.stack(points)


def _read(layers: LastLayers, points: np.ndarray, judge: Judge) -> list[LayerValues]:
    """Each last layer's values, with the two leading axes of `points`."""
    found = layers.read(judge.compressed(points.reshape(-1, *points.shape[2:])))
    return [
        LayerValues(*(np.asarray(x, float).reshape(*points.shape[:2], -1) for x in values))
        for values in found
    ]


def _read_last_layers(
    problem: Problem, points: np.ndarray, has_cut: bool
) -> tuple[LastLayers, list[LayerValues]]:
    """The model's last layers, and their values at these points.

    A PyTorch module is changed in PyTorch only if the attack looks inside it. Otherwise its
    compiled copy is changed, which saves recording and verifying it again.
    """
    defense, search_copy = problem.judge.defense, problem.search_copy.defense
    parts = hosted_parts(defense)
    layers: LastLayers
    if len(parts) == 1 and is_wrapped_module(parts[0]) and (has_cut or hosted_parts(search_copy)):
        from jaxdef.auto.planted.in_pytorch import PyTorchLayers

        layers = PyTorchLayers(defense, module_in(parts[0]), problem.num_classes, problem.settings)
        if values := _read(layers, points, problem.judge):
            return layers, values
    layers = JaxLayers(search_copy, problem.settings)
    return layers, _read(layers, points, problem.judge)


def _outermost_corners(values: Sequence[LayerValues]) -> np.ndarray:
    """For each image, the corner whose features lie farthest from the mean of its points'."""
    features = np.concatenate([x.features for x in values], -1)
    distances = np.linalg.norm(features - features.mean(1, keepdims=True), axis=-1)
    first = distances.shape[1] // 2
    return first + distances[:, first:].argmax(1)


def _fit(
    layers: LastLayers, values: Sequence[LayerValues], points: np.ndarray, judge: Judge
) -> tuple[list[Readout], np.ndarray, np.ndarray]:
    """Choose a corner for each image, and fit the new layers.

    Returns them, the rows of the images for which that worked, and those images' corners.
    """
    rows, chosen = np.arange(len(points)), _outermost_corners(values)
    corners, is_inner = points[rows, chosen], np.arange(points.shape[1]) != chosen[:, None]
    inner = [x.features[is_inner].reshape(len(rows), -1, x.features.shape[-1]) for x in values]
    planted = [x.features[rows, chosen] for x in values]
    if judge.is_random:  # The corner may have stood out only by a chance draw.
        repeated = _read(layers, np.repeat(corners[:, None], _DRAWS, 1), judge)
        planted = [x.features.mean(1) for x in repeated]
    rows = rows[np.all(list(map(can_separate, inner, planted)), 0)]
    if not len(rows):
        return [], rows, corners[rows]
    readouts = [
        fit_readout(others[rows], own[rows], layer.logits[rows, 0], judge.is_random)
        for others, own, layer in zip(inner, planted, values, strict=True)
    ]
    return readouts, rows, corners[rows]


def _judge_of(planted: Defense, images: np.ndarray, problem: Problem) -> Judge:
    # The new layer subtracts nearly equal numbers, which bfloat16 would round away.
    settings = dataclasses.replace(problem.settings, precision="float32", stop_early=True)
    judge = Judge(planted, images, Untargeted(np.zeros(len(images), np.int32)), settings)  # type: ignore[arg-type]
    # With one class for all clean images, a vote's noise would not show, so this is handed on.
    vars(judge)["is_random"] = problem.judge.is_random
    return judge


def _share_in_class(judge: Judge, points: np.ndarray, label: int) -> np.ndarray:
    """For each point, the share of draws in which the model gives it this class."""
    draws = range(1, _DRAWS + 1) if judge.is_random else [0]
    answers = [judge.verdicts(points, Stream.JUDGE, draw=draw).label for draw in draws]
    return (np.array(answers) == label).mean(0)


def _choose_images(labels: np.ndarray, broken: np.ndarray, count: int) -> np.ndarray:
    """Images of as many classes as possible, so their features lie apart; unbroken ones first."""
    order, seen = np.argsort(broken, kind="stable"), Counter[int]()
    repeats = []
    for label in labels[order].tolist():
        repeats.append(seen[label])
        seen[label] += 1
    return order[np.argsort(repeats, kind="stable")[:count]]


def _plant_and_attack(
    problem: Problem, points: np.ndarray, attack: Callable[[Problem], Outcome], has_cut: bool
) -> AttackTest:
    too_few = AttackTest(skipped=f"a break could be planted in fewer than {FEWEST_PLANTED} images")
    images = points[:, 0]
    layers, values = _read_last_layers(problem, points, has_cut)
    readouts, rows, corners = _fit(layers, values, points, problem.judge)
    if len(rows) < FEWEST_PLANTED:
        return too_few

    with layers.replaced(readouts) as planted:
        judge = _judge_of(planted, images[rows], problem)
        shares = _share_in_class(judge, images[rows], 0), _share_in_class(judge, corners, 1)
        rows = rows[np.minimum(*shares) >= _RELIABLE]
        if len(rows) < FEWEST_PLANTED:
            return too_few
        judge = _judge_of(planted, images[rows], problem)
        prepared = Problem.prepare(judge, problem.attack, problem.threat, problem.starts)
        if on_cpu() and images[0].size <= _MOST_BRIEF_VALUES and not (has_cut or judge.is_random):
            prepared = prepared.replace(brief_steps=_BRIEF_STEPS)
        outcome = attack(correct_search(prepared)[0])
        found = outcome.success
        if judge.is_random:
            found = _share_in_class(judge, outcome.x_adv, 1) >= 0.5
    return AttackTest(len(rows), int(found.sum()))


def run_attack_test(
    problem: Problem,
    outcome: Outcome,
    attack: Callable[[Problem], Outcome],
    *,
    has_cut: bool,
    steps: int,
) -> AttackTest | None:
    """Test the attack that gave `outcome`. The result is None if no image survived it.

    Args:
        problem: the one that was attacked.
        outcome: its unbroken images are the first to get a planted break.
        attack: runs the same attack on another problem.
        has_cut: whether anything was found in the model that could mislead a gradient.
        steps: the gradient steps that the attack took, over all images.
    """
    if outcome.success.all() or not 0 < float(np.asarray(problem.threat.eps)) < np.inf:
        return None
    if counts_queries(problem.judge.defense):
        return AttackTest(skipped="the model holds a black box")
    if len(problem.images) < FEWEST_PLANTED:
        return AttackTest(skipped=f"it takes {FEWEST_PLANTED} images")
    if steps < _FEWEST_STEPS and not has_cut:
        return AttackTest(skipped="the run was short, and nothing cuts the model's gradient")

    count, points = _HOSTED_SIZE if hosted_parts(problem.search_copy.defense) else _SIZE
    images = to_float(problem.images[_choose_images(outcome.label, outcome.success, count)])
    say(f"  Testing the attack on {len(images)} images, in a copy of the model with planted breaks")
    try:
        result = _plant_and_attack(problem, _draw_points(problem, images, points), attack, has_cut)
    except Exception as error:  # A user's model may object in any way, and the run must go on.
        result = AttackTest(skipped=f"the model fails with another last layer ({cause_of(error)})")
    say(f"  attack test: {result}")
    return result


def rehearse_attack_test(
    problem: Problem, attack: Callable[[Problem], Outcome], steps: int
) -> None:
    """Compile the test's programs on a spare core, by running it before the attack has ended.

    It is for a model with no cut in its gradient, and an attack that is expected to take `steps`.
    """
    (count, points), labels = _SIZE, np.asarray(problem.goals.label)
    parts = problem.search_copy.defense, problem.attack, problem.threat
    if steps >= _FEWEST_STEPS and can_rehearse(*parts):
        images = to_float(problem.images[_choose_images(labels, np.zeros(len(labels)), count)])
        draw = partial(_draw_points, problem, images, points)
        rehearse(lambda: _plant_and_attack(problem, draw(), attack, has_cut=False))
