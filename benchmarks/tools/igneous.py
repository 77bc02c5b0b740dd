"""Igneous, with a process on each core."""

from __future__ import annotations

import os
import shutil

from benchmarks.case import MESH_LEVELS, Case, Work
from tests.servers import OFFLINE


def mesh(case: Case) -> Work:
    """Its default simplification keeps about as many triangles as ours. Draco has the same, quick, level."""
    os.environ.update(OFFLINE, TQDM_DISABLE="1")  # Its cloud clients would look for credentials at a metadata address.
    import igneous.task_creation as creation
    from taskqueue import LocalTaskQueue

    shutil.copytree(case.source, case.target)
    path, cores = f"file://{case.target}", len(os.sched_getaffinity(0))

    def work() -> None:
        queue = LocalTaskQueue(parallel=cores, progress=False)
        queue.insert(creation.create_meshing_tasks(path, 0, (128, 256, 256), mesh_dir="mesh", sharded=True))
        queue.execute()
        options = {"num_lod": MESH_LEVELS - 1, "min_shards": cores, "draco_compression_level": 1}
        queue.insert(creation.create_sharded_multires_mesh_tasks(path, min_chunk_size=(64, 64, 64), **options))
        queue.execute()

    return work
