"""Tells whether an output is only partly written. It needs no plan and reads no chunk.

Each run leaves a claim in its target, which says what box the run set out to write and whether it finished.
"""

from __future__ import annotations

from contextlib import suppress

from arrayflow.array.levels import if_readable
from arrayflow.array.opening import stored_view
from arrayflow.errors import ArrayflowError, ConfigError
from arrayflow.formats.layout import MARK
from arrayflow.geometry import Box
from arrayflow.runtime import claims, history
from arrayflow.stores import Store

_PATCHED = "; later runs wrote some regions, which may have completed it; run the whole plan to be sure"


def why_partial(store: Store) -> str | None:
    """Why the array, image, table or dataset in a folder is only partly written, or None if nothing shows that."""
    own = [store]
    with if_readable(), suppress(ConfigError):  # Some stores cannot be listed, and a huge folder is no output.
        own = history.outputs(store, depth=2)
        if (parent := store.parent()) and own == [store] and not claims.read_claims(store) and store.head(MARK).version:
            own = history.outputs(parent, depth=1)  # One level of an image has the claims for all.
    with if_readable():
        claimed = [(folder, claims.read_claims(folder)) for folder in own]
        for _, record in claimed:
            if unfinished := _unfinished(record):
                is_patched = any(each.finished and each.epoch > unfinished.epoch and not each.nonce for each in record)
                return _progress(store, unfinished) + _PATCHED * is_patched
        for folder, record in claimed:
            if gap := _gap(folder, record):
                doubt = f", as far as its last {claims.KEPT} runs show" * (len(record) >= claims.KEPT)
                return f"plans have written only regions of it, and not {gap}{doubt}"
    return None


def _unfinished(record: list[claims.Claim]) -> claims.Claim | None:
    """The last claim that has not finished, and whose box later ones have not written in full."""
    finished: list[claims.Claim] = []
    for claim in reversed(record):
        # The first release's claims, which have no portable fingerprint, do not say whether they finished.
        if claim.finished or not claim.portable:
            finished.append(claim)
        # A plan that works in place changes what is there, so it does not make up for a missing block.
        elif _outside(claim.box, [later.box for later in finished if claim.nonce or not later.nonce]):
            return claim
    return None


def _progress(store: Store, claim: claims.Claim) -> str:
    with suppress(ArrayflowError):  # Without the run's record, the claim still shows that it did not finish.
        for run in history.runs_of(store):
            if claim.run.startswith(run.id.rpartition("-")[2]) and run.state != "done":
                state = {"running": "is under way", "silent": "has gone silent", "stopped": "was stopped"}
                steps = f" in its {len(run.steps)} steps" * (len(run.steps) > 1)
                counts = f"{run.done:,} of {run.tasks:,} tasks done{steps}"
                return f"its run {state.get(run.state, run.state)}, with {counts}"
    return "a run that writes it has not finished"


def _gap(folder: Store, record: list[claims.Claim]) -> Box | None:
    """A box that no run has set out to write and whose last chunk is absent, if a plan created the array."""
    if not record or not folder.head(MARK).version or (view := stored_view(folder)) is None:
        return None
    for stored in _outside(view.stored_box(view.box), [claim.box for claim in record if not claim.nonce]):
        box = view.map.from_stored(stored)
        if not any(view.volume.versions(view.keys(Box([stop - 1 for stop in box.stop], box.stop))).values()):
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
