"""A process that runs a pipeline until it is killed. Victims are forked from one that has loaded all they need."""

import errno
import itertools
import os
import random
import signal
import sys

import arrayflow as af
import arrayflow.checkpoint
import arrayflow.stores.gcs
import arrayflow.stores.s3
from tests.chaos import pipelines

FAULT_FREE = {name: pipelines.fault_free(name) for name in pipelines.NAMES}
DISK_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOSPC)

_BY_PATH = {"open", "os.rename", "os.link", "os.remove", "os.mkdir"}
_BY_DESCRIPTOR = {"os.utime", "os.setxattr", "fcntl.fcntl"}


def run(pipeline, seed, kill_at, error_rate, errors):
    """Die just before the file system call number `kill_at`, and fail others. `errors` counts those by kind."""
    rng, calls = random.Random(seed), itertools.count(1)

    def meddle(event, arguments):
        by_path = event in _BY_PATH and str(arguments[0]).startswith(pipeline.folder)
        if (by_path or event in _BY_DESCRIPTOR) and next(calls) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if by_path and rng.random() < error_rate:
            kind = rng.randrange(len(DISK_ERRORS) - (event == "open" and not arguments[2] & os.O_CREAT))
            errors[kind] += 1
            raise OSError(DISK_ERRORS[kind], "injected")

    plan = pipeline.plan()
    if "://" not in pipeline.folder:
        sys.addaudithook(meddle)
    try:
        plan.run()
    except af.ArrayflowError as error:
        # A run may fail for a fault that we caused, and for nothing else.
        if not all("injected" in line for line in str(error).splitlines()[isinstance(error, af.TaskError) :]):
            raise
