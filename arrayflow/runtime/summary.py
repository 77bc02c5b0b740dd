"""One record that vouches for all of a workload's receipts, so that a rerun on a bucket needs only listings.

It holds a hash of the plan, and of the listings of the sources, the targets and the receipts. A run leaves it only if
the sources were the same at its start and at its end, and the targets are just as its receipts say.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.array.stored import StoredVolume
from arrayflow.array.volume import HeldVolume
from arrayflow.errors import ArrayflowError
from arrayflow.expr.volume import Computed
from arrayflow.formats.documents import dump_document, read_document
from arrayflow.formats.layout import PRIVATE
from arrayflow.geometry import Box
from arrayflow.identity.encoding import digest
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.workload import SCRATCH, Workload
from arrayflow.stores import Store, Version

VERSION = 1
KEY = f"{PRIVATE}/summary.json"
FEWEST_TASKS = 16  # Fewer receipts are as quickly checked one by one.
MOST_OBJECTS = 100_000  # One task makes each listing, so beyond this many tasks together are quicker.


class _TooManyError(ArrayflowError):
    pass


class Outputs(NamedTuple):
    total: int  # the sum of `_hashed` over all stored objects
    receipts: str  # a hash of their listing


def is_possible(workload: Workload) -> bool:
    """Whether listings show all that its tasks depend on."""
    operation = workload.operation
    is_plain = operation.runs_alone and not (
        operation.in_place or operation.files or operation.table or workload.is_opaque
    )
    return (
        is_plain
        and workload.home.lists
        and workload.region == operation.outputs[0].box
        and workload.task_count >= FEWEST_TASKS
        and all(
            _is_listable(volume) if isinstance(volume, StoredVolume) else isinstance(volume, HeldVolume | Computed)
            for volume in operation.volumes.values()
        )
    )


def _is_listable(volume: StoredVolume) -> bool:
    spec = volume.spec
    is_small = Box.of(spec.shape).coarsen(spec.object_shape).size <= MOST_OBJECTS
    return is_small and volume.is_listable


def of_inputs(workload: Workload) -> int:
    """A hash of the plan and of its sources as they are now, or 0 if they cannot be listed."""
    operation = workload.operation
    own = {target.volume.identity for target in operation.targets}
    stored = [
        each for each in operation.volumes.values() if isinstance(each, StoredVolume) and each.identity not in own
    ]
    shapes = [view.box for view in (*operation.sources, *operation.bases, *(each.view for each in operation.targets))]
    with suppress(ArrayflowError):
        listed = [_total(volume, "") for volume in stored]
        plan = operation.fingerprint, operation.tiling, operation.contents, sorted(workload.context.items())
        return int(digest(plan, shapes, workload.region, listed), 16)
    return 0


def of_receipt(receipt: Receipt) -> int:
    """Its share of `Outputs.total`."""
    tables = ((name, table) for name, table in receipt.outputs.items() if name != SCRATCH)
    return sum(
        _hashed(name, key, stamp.version) for name, table in tables for key, stamp in table.items() if stamp.version
    )


def figures_if_unchanged(workload: Workload, inputs: int) -> dict[str, int] | None:
    """The figures of the last run, if nothing has changed since."""
    with suppress(ArrayflowError):
        stored = read_document(workload.home, KEY) or {}
        if stored.get("version") == VERSION and stored.get("inputs") == f"{inputs:x}":
            is_same = stored.get("outputs") == digest(*_outputs(workload))
            return dict(stored["figures"]) if is_same else None
    return None


def save(workload: Workload, inputs: int, written: int, figures: Mapping[str, int]) -> None:
    """`inputs` is from the start of the run, and `written` is the sum of `of_receipt` over all its tasks."""
    with suppress(ArrayflowError):  # Without it, the next run checks each receipt.
        if of_inputs(workload) == inputs and (outputs := _outputs(workload)).total == written:
            fields = {
                "version": VERSION,
                "inputs": f"{inputs:x}",
                "outputs": digest(*outputs),
                "figures": dict(figures),
            }
            commit(workload.home, KEY, dump_document(fields), IOContext(threads=1))


def _outputs(workload: Workload) -> Outputs:
    total = sum(_total(target.volume, workload.names[target.identity]) for target in workload.operation.targets)
    return Outputs(total, digest(sorted(_listed(workload.receipts).items())))


def _total(volume: StoredVolume, name: str) -> int:
    return sum(_hashed(name, key, version) for key, version in _listed(volume).items())


def _listed(holder: Store | StoredVolume) -> dict[str, Version]:
    if (found := holder.listing(MOST_OBJECTS)) is None:
        raise _TooManyError
    return found


def _hashed(name: str, key: str, version: Version) -> int:
    return int(digest(name, key, version), 16)
