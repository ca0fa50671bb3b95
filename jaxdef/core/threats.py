"""How far an attacker may move an image: `Threat`, and the balls of L∞, L2 and L1.

Every method works on one image. A built-in threat is trusted, and any other is checked and handled
more cautiously; see `Threat._is_built_in`. `sparse_threats` and `masked` have the other built-ins.
"""

import dataclasses
import inspect
import re
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, is_built_in
from jaxdef.core.thresholds import cut_to_budget

# A floor for denominators that may be 0.
TINY = 1e-30
# A point that `project` moves by no more than this in any pixel was inside already.
_SETTLED = 1e-4
# Adding this share of a float32 to it, or taking it away, gives its neighbour.
_ONE_FLOAT = 1.25 * 2**-24
# The step lengths that the default `ascent` tries. Short ones keep the gradient's order, which a
# sparse set needs, and long ones reach a box's corner.
_REACHES = 0.5, 8.0, 1e4
# Reports and attacks know the built-in threats by these names.
_BUILT_IN_NAME = re.compile(r"linf|l2|l1|l0|patch|masked-.*")
OWN = "own-"
"""Goes before the name of a user's threat that could be taken for a built-in one."""


def clip_pixels(point: Array) -> Array:
    return jnp.clip(point, 0.0, 1.0)


def unit(vector: Array) -> Array:
    """Scale to L2 length 1; zero stays zero."""
    # Squaring a gradient of 1e-25 would underflow, so bring it near 1 first.
    vector = vector / jnp.maximum(jnp.abs(vector).max(), TINY)
    # XLA may divide once by the product of the two floors, so that must not underflow.
    return vector / jnp.maximum(jnp.linalg.norm(vector.ravel()), 1e-7)


def hyphenated(kind: type) -> str:
    """`square-patch` for the class `SquarePatch`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", "-", kind.__name__)
    return words.strip("-").lower()


def _shown(value: Any) -> str:
    """A field's value for a `repr` or a message; an array as its type and shape."""
    if isinstance(value, Tracer) or getattr(value, "shape", None):
        return f"{value.dtype}{list(value.shape)}"
    is_number = isinstance(value, float | np.floating | np.ndarray | Array)
    return f"{value:g}" if is_number else repr(value)


def _describe(threat: "Threat") -> str:
    """A threat's `repr`, such as `Linf(8/255)`."""
    fields = {name: _shown(value) for name, value in sorted(vars(threat).items())}
    if isinstance(threat, Linf) and isinstance(threat.eps, float) and 0 < threat.eps < 1:
        levels = threat.eps * 255
        if abs(levels - round(levels)) < 1e-6 * levels:
            fields["eps"] = f"{round(levels)}/255"
    settings = [fields.pop("eps"), *(f"{name}={value}" for name, value in fields.items())]
    return f"{type(threat).__name__}({', '.join(settings)})"


def _require_by_keyword(kind: type) -> None:
    """Make a subclass's fields that have no default keyword-only.

    A dataclass would otherwise refuse them, since they follow `eps`, which has a default.
    """
    if getattr(vars(kind).get("eps"), "kw_only", None) is True:  # Then they do not follow it.
        return
    for name, hint in inspect.get_annotations(kind).items():
        if not hasattr(kind, name) and "ClassVar" not in str(hint):
            setattr(kind, name, dataclasses.field())
        field = vars(kind).get(name)
        if name == "eps" or not isinstance(field, dataclasses.Field):
            continue
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            field.kw_only = True


class Threat(Pytree):
    """The images that an attacker may show: those within `eps` of the image, with pixels in [0, 1].

    A subclass defines `distance` and `project`, for one image of shape (height, width, channels).
    `sample` and `ascent` follow from `project` unless they are defined too. Its `name` is the
    class's, in lower case with hyphens, and after `own-` if a built-in threat has it. Methods are
    traced, and so is `eps`, of which attacks also use fractions. Other fields without a default are
    passed by keyword. An example counts only if `distance` allows it and `project` leaves it where
    it is.

    FGSM, BIM, PGD, MIM, APGD, `Anneal` and the wrappers around them follow these methods. An attack
    with a geometry of its own, such as `Square`, only has its results projected, and warns of that.
    One that lacks L∞ or L2 is refused, unless the threat subclasses a norm that it supports.

    Args:
        eps: the radius. If it is infinite, attacks that minimise distance run to their end.
            `perturb` also takes a vector, with one radius for each image.

    Example:
        >>> class Darken(jaxdef.Threat):
        ...     def distance(self, image, point):
        ...         return jnp.where((point > image).any(), jnp.inf, (image - point).max())
        ...     def project(self, image, point):
        ...         return jnp.clip(point, jnp.maximum(image - self.eps, 0), image)
        >>> examples = jaxdef.craft(jaxdef.attacks.FGSM(), model, images, labels, Darken(0.1))
        >>> bool((examples <= images).all())
        True
    """

    eps: ArrayLike = float("inf")
    name: ClassVar[str] = "threat"

    def __init_subclass__(cls, **options: Any) -> None:
        if "__repr__" not in vars(cls):
            cls.__repr__ = _describe  # type: ignore[assignment, method-assign]
        _require_by_keyword(cls)
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = hyphenated(cls)
        if not is_built_in(cls) and _BUILT_IN_NAME.fullmatch(str(cls.name)):
            namesakes = (
                x for x in cls.__mro__ if is_built_in(x) and vars(x).get("name") == cls.name
            )
            if not any(map(cls._acts_as, namesakes)):
                cls.name = OWN + cls.name

    def __post_init__(self) -> None:
        if isinstance(self.eps, int):
            object.__setattr__(self, "eps", float(self.eps))
        elif isinstance(self.eps, list | tuple):
            object.__setattr__(self, "eps", jnp.asarray(self.eps, jnp.float32))
        kind, radii = type(self).__name__, self._known_radii()
        if radii.dtype.kind not in "fiu" or np.ndim(self.eps) > 1:
            raise InputError(
                f"{kind}'s eps is {_shown(self.eps)}; pass a number, or a vector with one for "
                "each image"
            )
        bad = radii[~(radii >= 0)]
        if bad.size:
            raise InputError(f"{kind}'s eps is {bad[0]}; it must be at least 0")

    def _known_radii(self) -> np.ndarray:
        """The radii as a vector, which is empty if they are traced and so cannot be checked."""
        return np.zeros(0) if isinstance(self.eps, Tracer) else np.ravel(np.asarray(self.eps))

    def _undefined(self, method: str) -> InputError:
        return InputError(f"{type(self).__name__} must define {method}(self, image, point)")

    @classmethod
    def _acts_as(cls, kind: type) -> bool:
        """Whether all its methods are those of this class, as in a subclass that changes none."""
        methods = "distance", "allows", "project", "sample", "ascent"
        return all(getattr(cls, name) is getattr(kind, name) for name in methods)

    @property
    def _is_norm_ball(self) -> bool:
        """Whether it acts as `Linf`, `L2` or `L1`."""
        return any(map(self._acts_as, THREATS.values()))

    @property
    def _is_built_in(self) -> bool:
        """Whether it acts as a built-in threat, so that its methods are trusted."""
        named = (x for x in type(self).__mro__ if vars(x).get("_saved_name"))
        return any(map(self._acts_as, filter(is_built_in, named)))

    def _check_fits(self, image_shape: tuple[int, ...]) -> None:
        """Raise an `InputError` if the threat makes no sense for images of this shape."""

    def _nearest_radius(self, radius: float, image_shape: tuple[int, ...]) -> float:
        """The radius to use in place of this one, since some threats take only whole numbers."""
        return radius

    def _contains(self, image: Array, point: Array) -> Array:
        """Whether a point is allowed. In a user's threat, `distance` and `project` must agree."""
        allowed = self.allows(self.distance(image, point))
        if self._is_built_in:
            return allowed
        return allowed & (jnp.abs(self.project(image, point) - point).max() <= _SETTLED)

    def distance(self, image: Array, point: Array) -> Array:
        """The least radius at which the attacker may show `point`.

        Args:
            image: the clean image.
            point: a changed image of the same shape.

        Returns:
            One number: 0 for the image itself, and infinite for a point that no radius allows.
        """
        raise self._undefined("distance")

    def allows(self, distance: ArrayLike) -> Array:
        """Whether a distance is within the radius, give or take float32 rounding.

        Args:
            distance: one or several results of `distance`.

        Returns:
            A boolean for each.
        """
        return jnp.isfinite(distance) & jnp.less_equal(distance, self.eps * (1 + 1e-5) + 1e-7)

    def project(self, image: Array, point: Array) -> Array:
        """Bring a point within the radius and the pixel range.

        Args:
            image: the clean image.
            point: any array of the same shape.

        Returns:
            An allowed image near `point`; `point` itself if it is allowed.
        """
        raise self._undefined("project")

    def sample(self, key: Array, image: Array) -> Array:
        """Draw a start for an attack: uniformly from a built-in ball, or else projected noise.

        Args:
            key: a JAX random key.
            image: the clean image.

        Returns:
            An allowed image.
        """
        return self.project(image, jax.random.uniform(key, image.shape))

    def ascent(self, gradient: Array) -> Array:
        """The direction of an attack's step, which is then projected.

        By default it is found by projecting steps from a grey image. Define it if the set is
        sparse, or depends on the image.

        Args:
            gradient: of the loss that the attack raises, shaped like an image.

        Returns:
            The step that gains most at a radius of 1. Attacks multiply it by a share of `eps`.
        """
        grey = jnp.full_like(gradient, 0.5)
        gradient = gradient / jnp.maximum(jnp.abs(gradient).max(), TINY)
        steps = jnp.stack([self.project(grey, grey + x * gradient) - grey for x in _REACHES])
        best = steps[jax.vmap(jnp.vdot, (0, None))(steps, gradient).argmax()]
        return best / jnp.maximum(self.eps, TINY)


class Linf(Threat, saved_as="linf"):
    """No pixel moves by more than `eps`.

    Args:
        eps: the radius, on pixels in [0, 1]; for 8 grey levels, 8 / 255.

    Example:
        >>> threat = jaxdef.Linf(8 / 255)
        >>> point = threat.project(images[0], 1 - images[0])
        >>> threat, bool(threat.allows(threat.distance(images[0], point)))
        (Linf(8/255), True)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        radii = self._known_radii()
        large = radii[(radii > 1) & np.isfinite(radii)]
        if large.size:
            raise InputError(
                f"an L∞ radius of {large[0]:g} exceeds the pixel range [0, 1]; "
                f"for {large[0]:g} grey levels, pass {large[0]:g}/255"
            )

    def distance(self, image: Array, point: Array) -> Array:
        return jnp.linalg.norm((point - image).ravel(), jnp.inf)

    def project(self, image: Array, point: Array) -> Array:
        return clip_pixels(jnp.clip(point, image - self.eps, image + self.eps))

    def sample(self, key: Array, image: Array) -> Array:
        return clip_pixels(image + self.eps * jax.random.uniform(key, image.shape, minval=-1))

    def ascent(self, gradient: Array) -> Array:
        return jnp.sign(gradient)


class L2(Threat, saved_as="l2"):
    """The change has Euclidean length at most `eps`.

    Args:
        eps: the radius, on pixels in [0, 1].

    Example:
        >>> grey = jnp.full((4, 4, 1), 0.5)
        >>> float(jaxdef.L2(1.0).project(grey, grey + 0.5).max())
        0.75
    """

    def distance(self, image: Array, point: Array) -> Array:
        return jnp.linalg.norm((point - image).ravel(), 2)

    def project(self, image: Array, point: Array) -> Array:
        shrink = jnp.minimum(1, self.eps / jnp.maximum(self.distance(image, point), TINY))
        return clip_pixels(image + shrink * (point - image))

    def sample(self, key: Array, image: Array) -> Array:
        # A point on the sphere in d + 2 dimensions, less two coordinates, is uniform in the ball.
        on_sphere = unit(jax.random.normal(key, (image.size + 2,)))
        return clip_pixels(image + self.eps * on_sphere[2:].reshape(image.shape))

    def ascent(self, gradient: Array) -> Array:
        return unit(gradient)


class L1(Threat, saved_as="l1"):
    """The pixels' absolute changes sum to at most `eps`.

    Args:
        eps: the radius, on pixels in [0, 1].

    Example:
        >>> grey = jnp.full((4, 4, 1), 0.5)
        >>> float(jaxdef.L1().distance(grey, grey + 0.25))
        4.0
    """

    def distance(self, image: Array, point: Array) -> Array:
        return jnp.linalg.norm((point - image).ravel(), 1)

    def project(self, image: Array, point: Array) -> Array:
        # Soft-threshold the change, and cap each value at its room within the pixel range. This is
        # the nearest allowed image. Clipping afterwards would leave a part of the radius unused.
        change, values = (point - image).ravel(), image.ravel()
        sizes, room = jnp.abs(change), jnp.where(change > 0, 1 - values, values)
        kept = cut_to_budget(lambda cut: jnp.clip(sizes - cut, 0, room), sizes.max(), self.eps)
        signs = jnp.sign(change)
        moved = values + signs * kept
        # Round toward the image. Over many tiny changes, rounding away could exceed the radius.
        moved -= jnp.where(jnp.abs(moved - values) > kept, signs * moved * _ONE_FLOAT, 0)
        return clip_pixels(moved.reshape(image.shape))

    def sample(self, key: Array, image: Array) -> Array:
        # A point on the L1 sphere in d + 1 dimensions, less one coordinate, is uniform in the ball.
        draws = jax.random.laplace(key, (image.size + 1,))
        inside = draws[1:] / jnp.abs(draws).sum()
        return clip_pixels(image + self.eps * inside.reshape(image.shape))

    def ascent(self, gradient: Array) -> Array:
        steepest = jax.nn.one_hot(jnp.abs(gradient).argmax(), gradient.size)
        return jnp.sign(gradient) * steepest.reshape(gradient.shape)


THREATS: dict[str, type[Threat]] = {threat.name: threat for threat in (Linf, L2, L1)}
