"""Finds the edits in an output whose last run had other blocks, another region or another kind of operation.

Receipts are named after their tasks, so a task cannot find those of such a run. Instead the new run reads all the
receipts once, as it opens the target, and tells its tasks which objects have changed since.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from arrayflow.array.access_log import Stamp
from arrayflow.errors import ArrayflowError
from arrayflow.runtime import claims, receipts
from arrayflow.runtime.edits import is_created, is_in_place
from arrayflow.runtime.output import Output
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.target import Target
from arrayflow.runtime.workload import RECEIPTS, Workload
from arrayflow.stores import ABSENT, Version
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
            found.append(Receipt("", receipt.epoch, {}, receipt.outputs, {}, receipt.plan, built_on=receipt.built_on))
            objects += sum(map(len, receipt.outputs.values()))
        if objects > MOST_OBJECTS:
            raise _TooManyError
    return found


def _changed(output: Output, name: str, oldest_first: list[Receipt]) -> dict[str, Stamp]:
    writes = _free_of_edits(output, name, oldest_first)
    last = dict(writes)
    if is_created(output):
        last = dict.fromkeys(_stored_keys(output), Stamp(ABSENT)) | last
    present = output.versions(last)
    # Runs that overlap in time may write in any order, so any receipt can vouch for a version.
    known = {key for key, stamp in writes if stamp.version == present[key] != ABSENT}
    return {key: stamp for key, stamp in last.items() if key not in known and stamp.version != present[key]}


def _free_of_edits(output: Output, name: str, oldest_first: list[Receipt]) -> list[tuple[str, Stamp]]:
    """What tasks wrote, oldest first, without the writes that may have carried an edit along.

    A task that writes part of an object keeps the rest as it finds it. So its write counts only if the version that it
    built on does. The first task to write an object must have found it absent, unless the array is the user's own.
    """
    writes: list[tuple[str, Stamp, Version | None]] = []
    first: dict[str, tuple[Version | None, int]] = {}
    successors: defaultdict[tuple[str, Version], list[Version]] = defaultdict(list)
    is_users = not is_created(output)
    for receipt in oldest_first:
        for key, stamp in receipt.outputs.get(name, {}).items():
            base = receipt.built_on.get(name, {}).get(key)
            first_base, first_epoch = first.setdefault(key, (base, receipt.epoch))
            # An object that is absent again in a later run has been erased.
            if base == first_base and (is_users if base else receipt.epoch == first_epoch):
                base = None
            if base is not None:
                successors[key, base].append(stamp.version)
            writes.append((key, stamp, base))
    trusted = [(key, stamp.version) for key, stamp, base in writes if base is None]
    while trusted:
        key, version = trusted.pop()
        trusted += [(key, later) for later in successors.pop((key, version), ())]
    return [(key, stamp) for key, stamp, base in writes if (key, base) not in successors]


def _stored_keys(output: Output) -> list[str]:
    """Someone may have painted where no receipt is: outside a region, or in the empty part of a sparse volume."""
    if not isinstance(output, Target) or not output.volume.is_listable:
        return []
    if (listing := output.volume.listing(MOST_OBJECTS + MOST_RECEIPTS)) is None:
        raise _TooManyError
    return list(listing)
