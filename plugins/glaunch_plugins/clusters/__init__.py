"""Recognise a Slurm allocation, mpirun, or a PyTorchJob pod."""

from __future__ import annotations

from collections.abc import Mapping

import glaunch

_SIGNS = ("SLURM_JOB_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")


@glaunch.hookimpl
def glaunch_cluster(environ: Mapping[str, str]) -> glaunch.Cluster | None:
    if not any(environ.get(name) for name in _SIGNS):
        return None
    from glaunch_plugins.clusters import mpi, pods, slurm

    # mpirun is often started inside an allocation or a pod, and is then what started this process.
    return mpi.detect(environ) or pods.detect(environ) or slurm.detect(environ)
