"""Finds the sources that have grown since a plan was built."""

from __future__ import annotations

from contextlib import suppress

from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError
from arrayflow.runtime.workload import Workload
from arrayflow.stores.concurrency import each_result


def grown_sources(workloads: list[Workload]) -> list[str]:
    """A phrase for each. A dataset's plan is left out, since it is built anew for each use."""
    found = (view for workload in workloads if workload.operation.bundle is None for view in workload.operation.bases)
    views = [view for view in found if view.producer is None and view.volume.store]
    concurrency = max((view.volume.store.read_concurrency for view in views if view.volume.store), default=1)
    return list(filter(None, each_result(_growth, views, min(concurrency, len(views)))))


def _growth(view: View) -> str:
    """A view that stops short of the array's old end does not ask for more."""
    old = view.volume.spec.shape
    with suppress(ArrayflowError):  # The run says what is wrong with it.
        new, ends = view.volume.present_shape(), view.stored_box(view.box).stop
        for axis, (before, after, end) in enumerate(zip(old, new, ends, strict=False)):
            if after > before and end + abs(view.map.step[axis]) > before and axis in view.map.axes:
                return f"{view.volume.url} has grown from {old} to {new}"
    return ""
