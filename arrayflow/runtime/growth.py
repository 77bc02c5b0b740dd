"""Finds the sources that have grown since a plan was built."""

from __future__ import annotations

from contextlib import suppress

from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError
from arrayflow.runtime.job import Job
from arrayflow.stores.lanes import each_result


def grown_sources(jobs: list[Job]) -> list[str]:
    """A phrase for each. A dataset's plan is left out, since it is built anew for each use."""
    found = (view for job in jobs if job.operation.bundle is None for view in job.operation.bases)
    views = [view for view in found if view.producer is None and view.volume.store]
    lanes = max((view.volume.store.read_lanes for view in views if view.volume.store), default=1)
    return list(filter(None, each_result(_growth, views, min(lanes, len(views)))))


def _growth(view: View) -> str:
    """A view that stops short of the array's old end does not ask for more."""
    old = view.volume.spec.shape
    with suppress(ArrayflowError):  # The run says what is wrong with it.
        new, ends = view.volume.present_shape(), view.stored_box(view.box).stop
        for axis, (before, after, end) in enumerate(zip(old, new, ends, strict=False)):
            if after > before and end + abs(view.map.step[axis]) > before and axis in view.map.axes:
                return f"{view.volume.url} has grown from {old} to {new}"
    return ""
