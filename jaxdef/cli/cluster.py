"""`--distributed`."""

import os

from jaxdef.core.errors import InputError


def join_cluster() -> None:
    """Start `jax.distributed`. JAX finds Slurm, MPI and TPU pods; elsewhere, variables say."""
    import jax

    try:
        count, number = (
            int(os.environ[name]) if name in os.environ else None
            for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
        )
        # Detection asks cloud metadata servers, which is needless once all is given.
        given = None not in (count, number) and "JAX_COORDINATOR_ADDRESS" in os.environ
        jax.distributed.initialize(
            num_processes=count,
            process_id=number,
            cluster_detection_method="deactivate" if given else None,
        )
    except ValueError as error:
        raise InputError(
            f"--distributed: {error} Set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and "
            "JAX_PROCESS_ID"
        ) from error
