"""Removes what runs leave behind. Chunks, metadata, claims and receipts are never touched."""

from __future__ import annotations

import time

from arrayflow.array.commit import drop_markers
from arrayflow.runtime import claims
from arrayflow.runtime.job import Job
from arrayflow.runtime.reports import Cleaning


def clean(jobs: list[Job], marker_days: float) -> Cleaning:
    scratch = temporary = markers = 0
    before = time.time() - marker_days * 86_400
    for job in jobs:
        temporary += job.scratch_area.sweep()
        scratch += sum(1 for _ in job.scratch_area.walk())
        job.scratch_area.clear()
        for target in job.operation.targets:
            if target.obstacle() is None:
                temporary += target.store.sweep()
                # An in-place plan that has not finished resumes by its markers, however old they are.
                needed = {old.token for old in claims.read_claims(target.store) if old.nonce and not old.finished}
                markers += drop_markers(target.store, before, needed)
    return Cleaning(scratch, temporary, markers)
