"""The record of the runs that have claimed a target, by which stragglers know to stop."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import edit_document
from arrayflow.errors import ConflictError, CorruptDataError
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.layout import PRIVATE
from arrayflow.geometry import Box, Index
from arrayflow.identity.encoding import digest
from arrayflow.runtime.operation import Operation
from arrayflow.stores import Store

VERSION = 1
KEY = f"{PRIVATE}/claims.json"
KEPT = 100


@dataclass(frozen=True, slots=True)
class Claim:
    record: str  # random, and new whenever the target is replaced
    epoch: int
    fingerprint: str
    start: Index
    stop: Index
    run: str
    tiling_key: str
    tiling: dict[str, Index]
    trusted_after: int = 0  # the last epoch in which another operation had this box
    resumed: bool = False  # whether this operation has had the target before
    nonce: str | None = None  # in place: tells this application from earlier and later ones
    version: str = ""  # in place: what stands for its function
    begun: bool = False  # in place: whether this application may have changed an object
    wrote: int = 0  # the last epoch in which this operation wrote; noted only where in-place plans have run
    finished: bool = False
    seal: str | None = None  # the sum of all receipts when the operation last finished

    # These two are stored beside the claims, so that the first release still reads them.
    portable: str = ""
    blocks: str = ""  # from `blocks_of`; if the run before had other blocks, it stays empty until this one finishes

    changed: Mapping[str, Mapping[str, Stamp]] | None = None  # not stored: see `runtime.other_blocks`

    @property
    def box(self) -> Box:
        return Box(self.start, self.stop)

    @property
    def token(self) -> str:
        return digest(self.fingerprint, self.nonce)

    def displaces(self, other: Claim) -> bool:
        return self.epoch > other.epoch and self.fingerprint != other.fingerprint and self.box.overlaps(other.box)

    def wrote_over(self, other: Claim) -> bool:
        return self.wrote > other.epoch and self.displaces(other)


def claim(operation: Operation, region: Box, run: str, again: bool, recognise: Callable[[list[Claim]], str]) -> Claim:
    """Take the next epoch of the operation's target. `recognise` gives the fingerprint to claim it under."""
    store, box = operation.outputs[0].store, operation.claimed(region)
    affected, neighbourhood = operation.affected(region), operation.neighbourhood(region)

    def add(document: Document) -> None:
        claims = _claims(document, store)
        fingerprint = recognise(claims)
        mine = [old for old in claims if old.fingerprint == fingerprint]
        # A plan whose inputs have moved has another fingerprint, but may find its receipts and scratch still good.
        kin = [old for old in claims if old in mine or (old.portable == operation.portable and not operation.in_place)]
        new = Claim(
            record=claims[0].record if claims else uuid.uuid4().hex,
            epoch=max((old.epoch for old in claims), default=0) + 1,
            fingerprint=fingerprint,
            start=box.start,
            stop=box.stop,
            run=run,
            tiling_key=operation.tiling_key,
            tiling=operation.tiling,
            resumed=bool(kin),
            wrote=max((old.wrote for old in mine), default=0),
            seal=next((old.seal for old in reversed(kin) if old.box == box), None),
            portable=operation.portable,
        )
        rivals = [old.epoch for old in claims if new.displaces(old)] + [old.trusted_after for old in mine]
        new = replace(new, trusted_after=max(rivals, default=0))
        # A neighbouring region may have written the rest of a chunk or shard that this one has a part of.
        before = [old for old in claims if not old.nonce and old.box.overlaps(neighbourhood)]
        blocks = blocks_of(operation, region)
        if not any(old.box.overlaps(affected) for old in before) or before[-1].blocks == blocks:
            new = replace(new, blocks=blocks)
        if operation.in_place:
            last = standing(claims, fingerprint)
            new = replace(new, version=last.version if last else operation.version)
            if last is None or (again and last.finished and last.run != run):
                new = replace(new, nonce=run)
            else:
                new = replace(new, nonce=last.nonce, begun=last.begun, finished=last.finished)
        others = [old for old in claims if not (old in mine and box.contains(old.box))]
        # An in-place claim is the only proof that its work was done, so age does not remove it.
        lasting = [old for old in others[:-KEPT] if old.nonce and old == standing(claims, old.fingerprint)]
        kept = [asdict(each) for each in (*lasting, *others[-KEPT:], new)]
        portable = {each["fingerprint"]: each.pop("portable") for each in kept}
        hashes = {str(each["epoch"]): each.pop("blocks") for each in kept}
        for each in kept:
            del each["changed"]
        document.update(version=VERSION, claims=kept, portable=portable, blocks=hashes)

    return _claims(edit_document(store, KEY, add), store)[-1]


def blocks_of(operation: Operation, region: Box) -> str:
    """Equal for two runs whose tasks have the same names, so that each finds the receipts of the other."""
    output = operation.outputs[0]
    return digest(
        operation.name, operation.tiling, operation.claimed(region), region, output.placement, output.is_whole
    )[:16]


def standing(claims: list[Claim], fingerprint: str) -> Claim | None:
    """The in-place application that a new run continues, unless others have since changed what it applied to."""
    last = next((old for old in reversed(claims) if old.fingerprint == fingerprint), None)
    if last is None:
        return None
    later = [other for other in claims if other.wrote_over(last)]
    # Half of an application is forgotten only once a whole new output has replaced it.
    replaced = any(other.finished and not other.nonce and other.box.contains(last.box) for other in later)
    return None if replaced or (later and last.finished) else last


def check(store: Store, mine: Claim) -> list[Claim]:
    """Stop a run whose target another operation has taken. Twins of one operation may both go on."""
    claims = read_claims(store)
    if not claims or claims[0].record != mine.record or any(other.displaces(mine) for other in claims):
        raise ConflictError(f"a newer run has taken over {store.url}, so this one stops; let the newer one finish")
    return claims


def check_and_begin(store: Store, mine: Claim) -> None:
    """What comes before a write. Only the first writers of a run change the record, and only if it matters."""

    def is_unnoted(old: Claim) -> bool:
        is_mine = (old.fingerprint, old.nonce) == (mine.fingerprint, mine.nonce) and old.box.contains(mine.box)
        return is_mine and old.wrote < old.epoch

    def note(document: Document) -> None:
        for stored, old in zip(document.get("claims", []), _claims(document, store), strict=True):
            if is_unnoted(old):
                stored.update(wrote=old.epoch, begun=bool(old.nonce))

    claims = check(store, mine)
    if any(old.nonce for old in claims) and any(map(is_unnoted, claims)):
        edit_document(store, KEY, note)


def finish(store: Store, mine: Claim, seal: str | None, blocks: str) -> None:
    def mark(document: Document) -> None:
        for stored, old in zip(document.get("claims", []), _claims(document, store), strict=True):
            if (old.fingerprint, old.box, old.nonce) == (mine.fingerprint, mine.box, mine.nonce):
                stored.update(finished=True, seal=seal)
        document.setdefault("blocks", {})[str(mine.epoch)] = blocks

    edit_document(store, KEY, mark)


def read_claims(store: Store) -> list[Claim]:
    return _claims(read_document(store, KEY) or {}, store)


def stored_tiling(operation: Operation) -> dict[str, Index] | None:
    """The block shapes that this operation last used on its target."""
    target = operation.outputs[0]
    for old in reversed([] if target.obstacle() else read_claims(target.store)):
        is_kin = old.fingerprint == operation.fingerprint or old.portable == operation.portable
        if is_kin and old.tiling_key == operation.tiling_key:
            return {name: tuple(shape) for name, shape in old.tiling.items()}
    return None


def _claims(document: Document, store: Store) -> list[Claim]:
    if document.get("version", VERSION) != VERSION:
        raise CorruptDataError(f"a newer arrayflow has written to {store.url}; upgrade arrayflow")
    try:
        portable, blocks = document.get("portable", {}), document.get("blocks", {})
        return [
            Claim(**each, portable=portable.get(each["fingerprint"], ""), blocks=blocks.get(str(each["epoch"]), ""))
            for each in document.get("claims", [])
        ]
    except (TypeError, KeyError, AttributeError) as error:
        raise CorruptDataError(f"{store.locate(KEY)} is damaged; restore it, or delete it") from error
