"""The one commit loop: read an object, merge, write it if its version is unchanged, and otherwise try again.

An update with a token takes effect once. Its write stores the token as the object's **tag**. Whoever replaces a tagged
object first writes a **marker**, a small object that records that tag. So an update that has landed always shows as
either the tag or a marker, and objects need no shared ledger.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

from arrayflow.array.access_log import Stamp
from arrayflow.array.io_context import IOContext
from arrayflow.errors import ConflictError, CorruptDataError, UnwritableError
from arrayflow.formats.documents import Document, dump_document, parse_document
from arrayflow.formats.layout import PRIVATE
from arrayflow.identity.encoding import checksum
from arrayflow.stores import ABSENT, NOTHING, Buffer, Entry, Store, retry
from arrayflow.stores.concurrency import for_each

NEUTRAL = "-"
_MARKERS = f"{PRIVATE}/applied"

Content = Buffer | None
"""An object's bytes, or None for an object that need not be stored."""


class OvertakenError(ConflictError):
    """An object changed after a task took its version, so the task has to start over."""


def commit(
    store: Store,
    key: str,
    content: Content | Callable[[bytes | None], Content],
    ctx: IOContext,
    *,
    blank: Callable[[], Buffer] = bytes,
    pinned: Stamp | None = None,
    token: str | None = None,
    strict: bool = False,
) -> Stamp:
    """Store one object. If it already holds the same bytes, it is not written again.

    Args:
        content: The new bytes, or a function from the object's present bytes to the new ones.
        blank: Gives the bytes to store in place of None, where the object has to exist to carry a tag.
        pinned: The state in which the caller saw the object. If it has since changed to content other than the new
            bytes, this raises OvertakenError.
        token: Makes the write take effect only once.
        strict: With `pinned`, raise OvertakenError for any change of the object's version.
    """
    for attempt in retry.attempts():
        ctx.check()
        with _looking(store, key, callable(content), None if attempt or strict else pinned) as found:
            ctx.count("bytes_read", len(found.data))
            if strict and pinned and found.version != pinned.version:
                raise OvertakenError(f"{store.locate(key)} was changed by another writer")
            # Look for the marker after reading the object: a marker is written before its tag goes away.
            if token and found.tag == token:
                return Stamp(found.version)
            if token and store.head(_marker(key, token)).version:
                # Another run of this update may have landed since we read, so ask for the version again.
                return Stamp(store.head(key).version)

            data = content(found.data if found.version else None) if callable(content) else content
            tag = token or (found.tag and NEUTRAL)
            if data is None and (tag or (found.version and not store.deletes_conditionally)):
                data = blank()
            stamp = Stamp(found.version) if data is None else Stamp(found.version, checksum(data), len(data))
            # A lost reply makes our own write look like a rival's, so compare content before calling it a conflict.
            if not token and (
                (pinned and stamp[:2] == pinned[:2] and data is not None) or _holds(store, key, found, data, ctx)
            ):
                return stamp
            if token and store.versions_repeat and _holds(store, key, found, data, ctx):
                # Writing these bytes again would keep the version, so rivals would not see that the tag changed.
                _mark(store, key, token)
                return stamp
            if pinned and found.version != pinned.version:
                ctx.count("conflicts", not attempt)  # A later attempt follows a refusal that is already counted.
                raise OvertakenError(f"{store.locate(key)} was changed by another writer")

            if found.tag and found.tag != NEUTRAL:
                _mark(store, key, found.tag)
            ctx.check()
            try:
                if data is None:
                    store.delete(key, expect=found.version)
                    return Stamp(ABSENT)
                version = store.put(key, data, expect=found.version, tag=tag)
            except ConflictError:
                ctx.count("conflicts")
                continue
        ctx.count("objects_written")
        ctx.count("bytes_written", len(data))
        if token:
            _mark(store, key, token)
        return stamp._replace(version=version)
    raise ConflictError(
        f"other writers kept changing {store.locate(key)} for {retry.POLICY.seconds:g} s; "
        "give each writer whole chunks or shards, or use fewer writers"
    )


def commit_new(store: Store, contents: Iterable[tuple[str, Content]], ctx: IOContext) -> dict[str, Stamp]:
    """Create many objects that were seen to be absent. A store can do that far more cheaply than one by one.

    An object that has no stamp in the result was created by another writer, and must go through `commit`.
    """
    stamps: dict[str, Stamp] = {}
    sent: dict[str, tuple[str, int]] = {}

    def stored() -> Iterator[tuple[str, Buffer]]:
        for key, data in contents:
            if data is None:
                stamps[key] = Stamp(ABSENT)
            else:
                sent[key] = checksum(data), len(data)
                yield key, data
        ctx.check()

    created = store.create(stored())
    ctx.count("objects_written", len(created))
    ctx.count("bytes_written", sum(sent[key][1] for key in created))
    return stamps | {key: Stamp(version, *sent[key]) for key, version in created.items()}


def require_conditions(store: Store, purpose: str, way_out: str) -> None:
    """Refuse a read-modify-write on a store with no conditional writes, where it could undo another writer's change."""
    if not store.conditional:
        raise UnwritableError(f"{store.url} has no conditional writes, which {purpose} needs; {way_out}")


def edit_document(store: Store, key: str, edit: Callable[[Document], object]) -> Document:
    """Commit a change to a JSON document. `edit` changes it in place, and may be called more than once."""
    document: Document = {}

    def merge(old: bytes | None) -> Content:
        nonlocal document
        document = {} if old is None else parse_document(old, store.locate(key))
        before = dump_document(document)
        edit(document)
        after = dump_document(document)
        return old if after == before else after

    commit(store, key, merge, IOContext(threads=1))
    return document


def drop_markers(store: Store, before: float, needed: Container[str]) -> int:
    """Remove the markers that were written before that time, except those of the `needed` tokens."""
    dropped = []

    def drop(key: str) -> None:
        marker = store.get(key)
        if marker.data.isdigit() and int(marker.data) <= before:
            with suppress(ConflictError):
                store.delete(key, expect=marker.version)
                dropped.append(1)

    for_each(
        drop, (key for key, _ in store.walk(_MARKERS) if key.rpartition("/")[2] not in needed), store.read_concurrency
    )
    return len(dropped)


def _looking(store: Store, key: str, merges: bool, pinned: Stamp | None) -> AbstractContextManager[Entry]:
    if pinned and pinned.version == ABSENT:
        return nullcontext(NOTHING)
    return store.editing(key) if merges else nullcontext(store.head(key))


def _holds(store: Store, key: str, found: Entry, data: Content, ctx: IOContext) -> bool:
    if data is None or not found.version:
        return data is None and not found.version
    if found.size != len(data):
        return False
    if len(found.data) != found.size:
        try:
            whole = store.get(key)
        except CorruptDataError:  # The store inflates this object and cannot, so it does not hold our bytes.
            return False
        ctx.count("bytes_read", len(whole.data))
        return whole.version == found.version and whole.data == bytes(data)
    return found.data == bytes(data)


def _marker(key: str, token: str) -> str:
    return f"{_MARKERS}/{key}/{token}"


def _mark(store: Store, key: str, token: str) -> None:
    with suppress(ConflictError):
        # Outside any batch, since it has to be on disk before the write that follows.
        store.child("").put(_marker(key, token), b"%d" % time.time(), expect=ABSENT)
