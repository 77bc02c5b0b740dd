"""The command `warm`."""

from __future__ import annotations

import os
import tempfile
import time

from arrayflow.cli.output import show


def warm() -> None:
    """Compile the usual kernels now, so that no later run waits for that. Call it when you build an image."""
    import numpy as np

    import arrayflow as af
    from arrayflow import compiled
    from arrayflow.compiled.compiling import cached
    from arrayflow.engines.warming import exercise, usual

    started = time.monotonic()
    os.environ[compiled.SETTING] = "1"
    with tempfile.TemporaryDirectory() as folder:  # for the loops over many chunks
        first = af.plan.copy(np.ones((8, 64), "uint8"), os.path.join(folder, "first"), chunks=4, block=-1)
        af.plan.copy(first, os.path.join(folder, "second"), block=-1).run(progress=False)
    if not cached:
        raise af.ConfigError("there is no folder to keep the kernels in; set NUMBA_CACHE_DIR to one that is writable")
    for name, dtype in usual():
        try:
            exercise(name, dtype)
        except af.PlanError as error:  # Its extra is not installed.
            show(f"skipped {name} of {dtype}: {error}")
    count = sum(len(each.signatures) for each in cached)
    show(f"{count} kernels are ready, after {time.monotonic() - started:.0f} s")
