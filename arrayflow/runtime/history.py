"""Finds and reads the records of the runs that wrote to a place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from arrayflow.array.levels import if_readable, level_paths
from arrayflow.errors import ConfigError, CorruptDataError, NotFoundError, StoreError, TransientError, warn
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import PRIVATE
from arrayflow.formats.nodes import METADATA_KEYS, read_node
from arrayflow.runtime import heartbeats, records
from arrayflow.runtime.records import RunRecord
from arrayflow.stores import Location, Store, open_store
from arrayflow.stores.concurrency import each_result

MOST_FOLDERS = 10_000
"""A search for outputs looks into no more files and folders than this."""


def runs(url: Location, *, storage_options: Mapping[str, Any] | None = None) -> list[RunRecord]:
    """List the recorded runs that wrote to a target. It works on any machine, also during a run.

    Args:
        url: The target of a step, one of its levels or variables, or a folder that holds several targets.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        The last 20 runs of each target, and any older ones that are still under way, with the latest last. Print one to
        see its failures.

    Raises:
        NotFoundError: There is nothing at `url`. A run creates a target only when it reaches that step.

    Example:
        >>> report = af.plan.copy(np.ones((4, 4)), "copy.zarr", chunks=2, block=2).run()
        >>> last = af.runs("copy.zarr")[-1]
        >>> last.state, last.done, last.tasks
        ('done', 4, 4)
    """
    store = open_store(url, options=storage_options)
    if not store.names():
        raise NotFoundError(f"there is no output at {store.url}; check the path, or look at an earlier step's target")
    return runs_of(store)


def runs_of(store: Store) -> list[RunRecord]:
    found = recorded_in(outputs(store))
    parent = store.parent()
    # An image or a dataset has its records in one of its arrays.
    with if_readable(), suppress(ConfigError):
        if parent and store.names(PRIVATE) and (not found or read_node(parent)):
            shared = recorded_in(outputs(parent, depth=1))
            found += [run for run in shared if any(step.target.endswith(parent.name) for step in run.steps)]
    return latest(found)


def latest(found: Iterable[RunRecord]) -> list[RunRecord]:
    """One record of each run, in the order of their starts."""
    by_id = {record.id: record for record in sorted(found, key=lambda record: record.updated)}
    return sorted(by_id.values(), key=lambda record: record.started)


def recorded_in(targets: Iterable[Store]) -> list[RunRecord]:
    def of(target: Store) -> list[RunRecord | None]:
        store = target.child(records.FOLDER)
        return [readable(store, name) for name in store.names() if name.endswith(".json")]

    def readable(store: Store, key: str) -> RunRecord | None:
        try:
            return read(store, key)
        except TransientError:
            raise
        except (CorruptDataError, StoreError) as error:
            warn(f"the record {store.locate(key)} is left out: {error}")
            return None

    stores = list(targets)
    concurrency = max((store.read_concurrency for store in stores), default=1)
    return [record for own in each_result(of, stores, concurrency) for record in own if record]


def read(store: Store, key: str) -> RunRecord | None:
    """A record in a folder of records, with the latest progress if the run has not ended."""
    if (document := read_document(store, key)) is None:
        return None
    record = records.from_document(document)
    if record.state != "running":
        return record
    try:
        if (first := _beside(store, document["first"])) and first.url != store.url:
            with suppress(StoreError):
                if own := read_document(first, key):
                    store, record = first, records.from_document(own)
        return heartbeats.with_heartbeats(record, document["phases"], store) if record.state == "running" else record
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise CorruptDataError(f"it is damaged ({error!r})") from error


def outputs(store: Store, depth: int = MOST_FOLDERS) -> list[Store]:
    """The arrays and tables at or under a folder that have records of ours. Their group may lack its metadata."""

    def members(folder: Store) -> list[str] | None:
        if folder is not store:
            with if_readable():  # Such as lost+found.
                return _members(folder)
            return []
        return _members(folder)

    found, level, seen = list[Store](), [store], 0
    for _ in range(depth + 1):
        if (seen := seen + len(level)) > MOST_FOLDERS:
            raise ConfigError(f"{store.url} holds over {MOST_FOLDERS:,} files and folders; give one target in it")
        looks = list(zip(level, each_result(members, level, store.read_concurrency), strict=True))
        found += [folder for folder, members in looks if members is None]
        if not (level := [folder.child(name) for folder, members in looks for name in members or ()]):
            break
    return found


def _members(folder: Store) -> list[str] | None:
    """The names in it that may hold outputs, or None if it is an output itself."""
    if folder.names(PRIVATE):
        return None
    with suppress(CorruptDataError):
        node = read_node(folder)
        if node and not node.is_group:
            return []
        if node and node.format == "precomputed":
            return [path for path in level_paths(folder, node) if folder.names(f"{path}/{PRIVATE}")]
    return [name for name in folder.names() if name not in METADATA_KEYS]


def _beside(store: Store, url: str) -> Store | None:
    """The store of a URL in the same bucket or file system. A record must not send our credentials anywhere else."""
    folder: Store | None = store
    while folder and not url.startswith(prefix := f"{folder.url.rstrip('/')}/"):
        folder = folder.parent()
    return folder and folder.child(url.removeprefix(prefix))
