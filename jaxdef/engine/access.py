"""What a model takes and gives, learnt by tracing it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError


def _black_boxes(model: Any) -> list[BlackBox]:
    return [part for part in hosted_parts(model) if isinstance(part, BlackBox)]


def counts_queries(model: Any) -> bool:
    """Whether each image shown may cost the user something, so that none may be padding."""
    return bool(_black_boxes(model))


def gives_scores(defense: Defense) -> bool:
    return all(box.returns != "labels" for box in _black_boxes(defense))


def _call(defense: Defense, key: Array, images: Array) -> Verdict:
    return defense(key, images)


def count_classes(defense: Defense, image_shape: tuple[int, ...]) -> int:
    """Trace the defense, without running it."""
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    try:
        verdict = jax.eval_shape(_call, defense, jax.random.key(0), images)
    except InputError:
        raise
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"the model cannot be traced ({type(error).__name__}); it must be a JAX function, or "
            "be wrapped in jaxdef.BlackBox"
        ) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(
            f"the model fails on a batch of shape {images.shape} ({cause}); it must take images of "
            "the data's size: NHWC in JAX, and NCHW in PyTorch"
        ) from error
    if not isinstance(verdict, Verdict):
        raise InputError(f"{type(defense).__name__} must return a Verdict; see Verdict.from_logits")
    return verdict.scores.shape[-1]
