"""Tells whether a plan that works in place is one that has already been applied, wholly or in part.

Its fingerprint changes with an upgrade of a package, of Python or of arrayflow, and when an input is moved. None of
those may apply it twice. So each application is also described in terms that outlast them, and where even those do
not settle it, the plan is refused.
"""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from arrayflow.array.io_context import IOContext
from arrayflow.errors import PlanError
from arrayflow.formats.documents import Document
from arrayflow.identity.encoding import digest
from arrayflow.identity.fingerprint import Fingerprint
from arrayflow.identity.lasting import Lasting, Verdict
from arrayflow.runtime import claims, descriptions, receipts
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.context import hidden
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.renewal import Comparison
from arrayflow.runtime.workload import Workload

_ORDER: tuple[Verdict, ...] = ("same", "unsure", "different")


class UnsureError(PlanError):
    """A plan that works in place may or may not be one that has been applied."""


def recognise(workload: Workload, record: list[Claim], run: str, again: bool) -> str:
    """The fingerprint under which the workload goes on: its own, or that of an earlier application of the same plan."""
    operation, box = workload.operation, workload.operation.claimed(workload.region)
    assert operation.function is not None
    fingerprints = dict.fromkeys(old.fingerprint for old in reversed(record) if old.nonce and old.box.overlaps(box))
    standing = list(filter(None, (claims.standing(record, each) for each in fingerprints)))
    standing.sort(key=lambda old: old.fingerprint != operation.fingerprint)
    unsure = None
    for old in standing:
        verdict = _compare(workload, old)
        if verdict == "same" and workload.is_opaque and operation.function.given_version is None and old.run != run:
            verdict = "unsure"
        if verdict == "same":
            return old.fingerprint
        if verdict == "unsure" and (old.begun or old.finished):
            unsure = unsure or old
    if unsure and not again:
        raise UnsureError(_doubt(workload, unsure))
    for old in [] if again or claims.standing(record, operation.fingerprint) else record:
        is_open = old.begun and not old.finished and not any(other.wrote_over(old) for other in record)
        if is_open and old.fingerprint != operation.fingerprint and old.box.overlaps(box):
            # Mending a function that failed in place makes it a new one, which would change the done part again.
            raise PlanError(
                f"another in-place plan has changed only part of {workload.home.url}, and this one would change "
                "that part again; to finish it with a mended function, give it the same region as before, and build it "
                f"with version={_token(workload, old)!r}, or to apply this plan to every element, run it with "
                "again=True"
            )
    return operation.fingerprint


def described(workload: Workload) -> Document:
    """What a later run compares itself with. docs/formats.md describes the fields."""
    operation, stored = workload.operation, _stored_inputs(workload.operation)
    held = [identity for identity, volume in operation.volumes.items() if not (volume.store or volume.notes_versions)]
    blanks = dict.fromkeys(
        [*held, *(each.hash for one in operation.functions for each in (one.code, one.keywords))], ""
    )
    is_whole = operation.region == operation.main.box
    document = {
        "frame": operation.hashed(operation.aliases | blanks, version="", is_whole=is_whole),
        "held": digest(held),
        "target": digest(workload.home.identity),
        "inputs": {digest(identity): url if os.path.isabs(url) else None for identity, url in stored.items()},
        "packages": operation.function.environment if operation.function else {},
        "functions": [
            {"version": each.given_version, "code": _kept(each.code), "keywords": _kept(each.keywords)}
            for each in operation.functions
        ],
    }
    return json.loads(json.dumps(document))  # type: ignore[no-any-return]


def _compare(workload: Workload, old: Claim) -> Verdict:
    operation = workload.operation
    is_same_box = old.box == operation.claimed(workload.region)
    if old.fingerprint == operation.fingerprint or (is_same_box and operation.version == old.fingerprint):
        return "same"
    if not (applications := descriptions.load(workload.home, old.fingerprint).get("applications")):
        return _compare_undescribed(operation, old) if is_same_box else "different"
    now = described(workload)
    verdict = min((_compare_described(workload, old, earlier, now) for earlier in applications), key=_ORDER.index)
    # If both are for the whole array and it has been resized, a part of it may be done.
    return verdict if is_same_box else _worst([verdict, "unsure"])


def _compare_described(workload: Workload, old: Claim, earlier: Document, now: Document) -> Verdict:
    if earlier["frame"] != now["frame"] or len(earlier["functions"]) != len(now["functions"]):
        return "different"
    upgraded = any(earlier["packages"].get(name, version) != version for name, version in now["packages"].items())
    verdicts: list[Verdict] = ["same" if earlier["held"] == now["held"] else "unsure" if upgraded else "different"]
    for before, after in zip(earlier["functions"], now["functions"], strict=True):
        verdicts.append(_compare_values(before["keywords"], after["keywords"], upgraded))
        if after["version"] is None:
            verdicts.append(_compare_values(before["code"], after["code"], upgraded))
        elif before["version"] is not None:
            verdicts.append("same" if before["version"] == after["version"] else "different")
        elif after["version"] != before["code"]["hash"]:  # It has been given a version, which may mean either.
            verdicts.append(_worst([_compare_values(before["code"], after["code"], upgraded), "unsure"]))
    if "different" not in verdicts and list(earlier["inputs"]) != list(now["inputs"]):
        verdicts.append(_compare_inputs(workload, old, earlier, now))
    return _worst(verdicts)


def _compare_values(before: Document, after: Document, upgraded: bool) -> Verdict:
    if before["hash"] == after["hash"]:
        return "same"
    if not before["lasting"] or not after["lasting"]:
        return "unsure"
    verdict = Lasting(**after["lasting"]).compare(Lasting(**before["lasting"]), upgraded)
    is_kin = not {before["hash"], *before["ancestors"]}.isdisjoint([after["hash"], *after["ancestors"]])
    return "unsure" if verdict == "different" and is_kin else verdict


def _compare_inputs(workload: Workload, old: Claim, earlier: Document, now: Document) -> Verdict:
    """Other inputs have other paths. They have been moved, or else this plan adds another frame to a sum."""
    has_moved = earlier["target"] != now["target"]
    compared = False
    for stage in workload.stages:
        for task in map(stage.task, range(stage.count)):
            if (receipt := receipts.load(workload, stage, task)) and receipt.plan == old.fingerprint:
                own = {name: table for name, table in receipt.inputs.items() if name != "target0"}
                comparison = Comparison(workload, replace(receipt, inputs=own), uuid.uuid4().hex, IOContext(), False)
                if not comparison.has_inputs(is_same_plan=False):
                    return "unsure" if has_moved or comparison.lacks_checksums else "different"
                compared = True
    former = [path for name, path in earlier["inputs"].items() if name not in now["inputs"]]
    is_gone = all(path and not os.path.lexists(path) for path in former) and bool(former)
    return "same" if compared and (has_moved or is_gone) else "unsure"


def _compare_undescribed(operation: Operation, old: Claim) -> Verdict:
    """The first release left only its fingerprint and that of the function, which an upgrade may have changed."""
    function = operation.function
    assert function is not None
    released = {each.hash: each.released for one in operation.functions for each in (one.code, one.keywords)}
    if operation.hashed(released) == old.fingerprint:
        return "same"
    if function.given_version is None:
        was_fingerprinted = re.fullmatch("[0-9a-f]{32}", old.version)
        may_be_it = function.code.released == old.version or (was_fingerprinted and not function.code.is_data)
    else:
        may_be_it = old.version in (function.given_version, function.code.released)
    others_may_differ = not function.keywords.is_data or bool(_stored_inputs(operation))
    is_alike = operation.hashed(released, version=old.version) == old.fingerprint
    return "unsure" if may_be_it and (is_alike or others_may_differ) else "different"


def _doubt(workload: Workload, old: Claim) -> str:
    if found := hidden(workload.operation):
        why = f"it cannot see into {found[0][1]}"
    elif old.box != workload.operation.claimed(workload.region):
        return (
            f"arrayflow cannot tell where this plan has been applied to {workload.home.url}: one like it was applied "
            f"to {old.box}, before the array was resized; give region= for the rest, or a new version= and again=True "
            "to apply it to every element"
        )
    else:
        why = "the two differ only as an upgrade, a move or a new process could make them"
    state = "has been applied to" if old.finished else "has been applied to part of"
    return (
        f"arrayflow cannot tell whether this is the in-place plan that {state} {workload.home.url}, since {why}; "
        f"if it is, build it with version={_token(workload, old)!r}, and it does only what is left; if it is another, "
        "run it with again=True"
    )


def _token(workload: Workload, old: Claim) -> str:
    """The `version=` that makes this plan that one."""
    return old.version if workload.operation.hashed(version=old.version) == old.fingerprint else old.fingerprint


def _stored_inputs(operation: Operation) -> dict[str, str]:
    """The URLs of all that it reads but the target, by their identities."""
    own = operation.targets[0].volume.identity
    found = {identity: each.url for identity, each in operation.volumes.items() if each.store and identity != own}
    return found | {file.identity: file.url for file in operation.files}


def _kept(fingerprint: Fingerprint) -> dict[str, Any]:
    lasting = fingerprint.lasting and asdict(fingerprint.lasting)
    return {"hash": fingerprint.hash, "ancestors": fingerprint.ancestors, "lasting": lasting}


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_ORDER.index)
