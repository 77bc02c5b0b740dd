"""Tells from the claims of past runs whether an output is only partly written. It needs no plan and reads no chunk."""

from __future__ import annotations

from contextlib import suppress

from arrayflow.array.levels import if_readable
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats.layout import MARK
from arrayflow.geometry import Box
from arrayflow.runtime import claims, history
from arrayflow.stores import Store


def why_partial(store: Store, view: View | None = None) -> str | None:
    """Why the array, image, table or dataset in a folder is only partly written, or None if nothing shows that.

    Args:
        view: The array that the folder opens as, if any. Parts of it that no plan has written then count too.
    """
    with if_readable(), suppress(ConfigError):  # A folder that is too large to search is no output.
        own = history.outputs(store, depth=2)
        if (parent := store.parent()) and own == [store] and not claims.read_claims(store) and store.head(MARK).version:
            own = history.outputs(parent, depth=1)  # One level of an image has the claims for all.
        for folder in own:
            if unfinished := _unfinished(claims.read_claims(folder)):
                return _with_progress(store, unfinished)
        if view and isinstance(view.volume, StoredVolume) and (gap := _gap(view)):
            return f"plans have written only regions of it, and not {gap}"
    return None


def _unfinished(record: list[claims.Claim]) -> claims.Claim | None:
    """The last claim that has not finished, and whose box later ones have not written in full."""
    finished: list[Box] = []
    for claim in reversed(record):
        # The first release's claims, which have no portable fingerprint, do not say whether they finished.
        if claim.finished or not claim.portable:
            finished.append(claim.box)
        elif _outside(claim.box, finished):
            return claim
    return None


def _with_progress(store: Store, claim: claims.Claim) -> str:
    for run in history.runs_of(store):
        if claim.run.startswith(run.id.rpartition("-")[2]) and run.state != "done":
            state = {"running": "is under way", "silent": "has gone silent", "stopped": "was stopped"}
            return f"its run {state.get(run.state, run.state)}, with {run.done:,} of {run.tasks:,} tasks done"
    return "a run that writes it has not finished"


def _gap(view: View) -> Box | None:
    """A box of an array that a plan created, which no plan has claimed and which has no data at its far end."""
    volume = view.volume
    assert volume.store is not None
    record = claims.read_claims(volume.store)
    # A full list may have lost old claims, and only the first level of an image has any.
    if not 0 < len(record) < claims.KEPT or not volume.store.head(MARK).version:
        return None
    for stored in _outside(view.stored_box(view.box), [claim.box for claim in record]):
        box = view.map.from_stored(stored)
        if not any(volume.versions(view.keys(Box([stop - 1 for stop in box.stop], box.stop))).values()):
            return box
    return None


def _outside(box: Box, others: list[Box]) -> list[Box]:
    """The boxes that are left of `box` without `others`."""
    left = [box] * bool(box.size)
    for other in (other for other in others if other.ndim == box.ndim):
        left = [piece for each in left for piece in _without(each, other)]
    return left


def _without(box: Box, other: Box) -> list[Box]:
    if not box.overlaps(other):
        return [box]
    pieces, shared = [], box.intersect(other)
    for axis in range(box.ndim):
        pieces += [
            box.with_axis(axis, box.start[axis], shared.start[axis]),
            box.with_axis(axis, shared.stop[axis], box.stop[axis]),
        ]
        box = box.with_axis(axis, shared.start[axis], shared.stop[axis])
    return [piece for piece in pieces if piece.size]
