"""Muon (Jordan et al., 2024): momentum whose singular values are brought near one."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

# Jordan's quintic Newton–Schulz iteration.
_COEFFICIENTS, _STEPS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(kernel: Array) -> Array:
    """Bring the singular values of a kernel's update near one, by Newton–Schulz iteration.

    The iteration runs on the small Gram matrix, so that only two matrix products are large.
    """
    matrix = kernel.reshape(-1, kernel.shape[-1])
    inputs, outputs = matrix.shape
    wide = matrix if inputs < outputs else jax.lax.optimization_barrier(matrix.T)
    wide /= jnp.linalg.norm(wide) + 1e-8
    # The Gram matrix squares the condition number, so half precision would not do.
    with jax.default_matmul_precision("highest"):
        a, b, c = _COEFFICIENTS
        gram = wide @ wide.T
        total = identity = jnp.eye(len(gram))
        for step in range(_STEPS):
            factor = a * identity + b * gram + c * gram @ gram
            total = factor @ total if step else factor
            gram = factor @ gram @ factor
        result = total @ wide
    result = result * (outputs / inputs) ** 0.5 if inputs < outputs else result.T
    return result.reshape(kernel.shape)


def _keep_norm(update: Array, kernel: Array | None) -> Array:
    """Adjust an update so that a convolution's filters keep a mean square norm of one.

    A given learning rate then always turns them by the same angle.
    """
    if kernel is None or kernel.ndim < 3:
        return update
    moved = kernel + update
    return moved * kernel.shape[-1] ** 0.5 / (jnp.linalg.norm(moved) + 1e-8) - kernel


def muon(rate: Array, weight_decay: float, normalised: bool) -> optax.GradientTransformation:
    """The optimiser: Muon for kernels, and Adam with no decay for biases and scales.

    If `normalised`, the momentum is 0.6 and not 0.95, and each convolution's norm is held fixed.
    """
    for_kernels = optax.chain(
        optax.trace(0.6 if normalised else 0.95, nesterov=True),
        optax.stateless_with_tree_map(lambda update, _: orthogonalise(update)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
        optax.stateless_with_tree_map(_keep_norm) if normalised else optax.identity(),
    )
    return optax.partition(
        {"kernel": for_kernels, "vector": optax.adam(rate, nesterov=True)},
        lambda params: jax.tree.map(lambda x: "kernel" if x.ndim > 1 else "vector", params),
    )
