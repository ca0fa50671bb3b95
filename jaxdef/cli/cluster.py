"""Joining the other processes of a cluster, for `--distributed`."""

import os

from jaxdef.core.errors import InputError


def _owns_all_visible_devices() -> bool:
    """Whether this process should use every GPU that it sees.

    Under Slurm or MPI, JAX otherwise gives a process only the GPU with its rank on the node.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return False
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and "," not in visible:
        return True  # It is bound to one GPU, whose number is then 0.
    # MPI comes first, since under mpirun Slurm's variables describe mpirun itself.
    processes_on_node = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if processes_on_node:
        return processes_on_node == "1"
    tasks = os.environ.get("SLURM_NTASKS")
    return tasks is not None and tasks == os.environ.get("SLURM_STEP_NUM_NODES")


def join_cluster() -> None:
    """Start `jax.distributed`. Call this before anything else uses JAX.

    JAX detects Slurm, MPI and TPU pods. Elsewhere the user sets JAX_COORDINATOR_ADDRESS,
    JAX_NUM_PROCESSES and JAX_PROCESS_ID.
    """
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
            # With None JAX chooses the devices, and with an empty list it hides none.
            local_device_ids=[] if _owns_all_visible_devices() else None,
            cluster_detection_method="deactivate" if given else None,
        )
    except ValueError as error:
        raise InputError(
            f"--distributed: {error} Set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and "
            "JAX_PROCESS_ID"
        ) from error
    # Turn the compilation cache off, since only the first process writes it. GPUs tune a shared
    # program together, so processes that miss the cache would wait for ever for one that hit it.
    if "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        jax.config.update("jax_enable_compilation_cache", False)
