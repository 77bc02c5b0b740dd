"""Finds the edits in an output whose last run had other blocks, another region or another kind of operation.

Receipts are named after their tasks, so a task cannot find those of such a run. Instead the new run reads all the
receipts once, as it opens the target, and tells its tasks which objects have changed since.
"""

from __future__ import annotations

import itertools

from arrayflow.array.access_log import Stamp
from arrayflow.errors import ArrayflowError
from arrayflow.runtime import claims, receipts
from arrayflow.runtime.edits import is_created, is_in_place
from arrayflow.runtime.output import Output
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.target import Target
from arrayflow.runtime.workload import RECEIPTS, Workload
from arrayflow.stores import ABSENT
from arrayflow.stores.concurrency import each_result

MOST_RECEIPTS, MOST_OBJECTS = 100_000, 1_000_000
"""One task reads them all and holds a record of each object."""
MOST_CHANGED = 20_000
"""The list of changed objects is sent to every worker."""

_BATCH = 256


class _TooManyError(ArrayflowError):
    pass


def changed_objects(workload: Workload) -> dict[str, dict[str, Stamp]] | None:
    """Find the objects whose present version is in no receipt.

    For each output's name, the result maps such an object's key to what a task last wrote there. It is None
    if there are too many to check, or if the store does not allow a listing.
    """
    record = claims.read_claims(workload.home)
    try:
        found = sorted((each for each in _receipts(workload) if not is_in_place(each, record)), key=lambda r: r.epoch)
        names = {workload.names[output.identity]: output for output in workload.operation.outputs}
        changed = {name: _changed(output, name, found) for name, output in names.items()}
    except ArrayflowError:
        return None
    return changed if sum(map(len, changed.values())) <= MOST_CHANGED else None


def _receipts(workload: Workload) -> list[Receipt]:
    """Read the receipts of every plan that wrote to the target. Their inputs are dropped, to save memory."""
    store, found, objects = workload.home.child(RECEIPTS), list[Receipt](), 0
    if (listing := store.listing(MOST_RECEIPTS)) is None:
        raise _TooManyError
    keys = iter(listing)
    while batch := list(itertools.islice(keys, _BATCH)):
        for receipt in filter(None, each_result(lambda key: receipts.read(store, key), batch, store.read_concurrency)):
            found.append(Receipt("", receipt.epoch, {}, receipt.outputs, {}, receipt.plan))
            objects += sum(map(len, receipt.outputs.values()))
        if objects > MOST_OBJECTS:
            raise _TooManyError
    return found


def _changed(output: Output, name: str, oldest_first: list[Receipt]) -> dict[str, Stamp]:
    tables = [receipt.outputs.get(name, {}) for receipt in oldest_first]
    last = {key: stamp for table in tables for key, stamp in table.items()}
    if is_created(output):
        last = dict.fromkeys(_stored_keys(output), Stamp(ABSENT)) | last
    present = output.versions(last)
    # Runs that overlap in time may write in any order, so any receipt can vouch for a version.
    known = {key for table in tables for key, stamp in table.items() if stamp.version == present[key] != ABSENT}
    return {key: stamp for key, stamp in last.items() if key not in known and stamp.version != present[key]}


def _stored_keys(output: Output) -> list[str]:
    """Someone may have painted where no receipt is: outside a region, or in the empty part of a sparse volume."""
    if not isinstance(output, Target) or not output.volume.is_listable:
        return []
    if (listing := output.volume.listing(MOST_OBJECTS + MOST_RECEIPTS)) is None:
        raise _TooManyError
    return list(listing)
