"""Starts JAX's CPU backend when `JAX_PLATFORMS` leaves it out."""

import jax
from jax._src import xla_bridge


def start_cpu_backend() -> None:
    """Make sure that there is a CPU backend, through which `jax.pure_callback` passes its arrays.

    The default backend and JAX's settings stay as they are. There is no public way to do this once
    JAX has started.
    """
    jax.devices()  # Starts the backends that were asked for.
    with xla_bridge._backend_lock:
        if "cpu" not in xla_bridge._backends:
            xla_bridge._backends["cpu"] = xla_bridge._init_backend("cpu")
