"""Says why a receipt does not show its task done. It looks at versions and hashes, and reads no chunk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

from arrayflow.formats.documents import Document
from arrayflow.runtime import descriptions, receipts
from arrayflow.runtime.context import MEANING, hidden
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.stage import Task
from arrayflow.runtime.workload import FILES, SCRATCH, Workload

_MOST_NAMED = 5
_OVERWRITING = "and a run will overwrite any edit there"


class Reasons:
    def __init__(self, workload: Workload, run: str) -> None:
        self._workload, self._run = workload, run
        self._description: Callable[[str], Document] = functools.cache(
            functools.partial(descriptions.load, workload.home)
        )

    def of(self, task: Task, receipt: Receipt) -> list[str]:
        workload = self._workload
        if receipts.is_signed(workload, task, receipt):
            found = [*self._context(receipt), *self._objects(receipt)]
        elif receipt.portable == receipts.portable_signature(workload, task):
            found = [*self._context(receipt)] or [self._elsewhere()]
        else:
            found = [*self._context(receipt), *self._plan(receipt)]
        return list(dict.fromkeys(found))[:_MOST_NAMED] or ["something else that the function holds changed"]

    @functools.cached_property
    def _parts(self) -> dict[str, str]:
        return descriptions.parts_of(self._workload.operation)

    def _context(self, receipt: Receipt) -> Iterator[str]:
        for _, description in hidden(self._workload.operation)[:1]:
            yield f"arrayflow cannot see into {description}; pass version="
        if receipt.context is not None:
            for name, new in self._workload.context.items():
                if (old := receipt.context.get(name, new)) != new:
                    yield f"{name} changed" + f" from {old} to {new}" * name.startswith("package ")
            if MEANING in {*receipt.context} ^ {*self._workload.context}:
                yield f"{MEANING} changed"
        elif self._workload.is_misread:
            yield "an earlier arrayflow wrote it, and took missing values for numbers, or longitudes for lengths"
        elif not receipt.has_context(self._workload, self._run) and not self._workload.is_opaque:
            yield "an earlier arrayflow wrote it, and did not track the arrays that the function captures"

    def _plan(self, receipt: Receipt) -> Iterator[str]:
        if receipt.plan == self._workload.operation.fingerprint:
            yield "the shape of an input or of the blocks changed"
        elif not (before := self._description(receipt.plan).get("parts") if receipt.plan else None):
            yield "another plan wrote it, and left no description to compare with"
        elif (
            before == self._parts
            and receipt.context == self._workload.context
            and not self._workload.operation.functions
        ):
            yield self._elsewhere()
        else:
            yield from _differences(before, self._parts)

    def _objects(self, receipt: Receipt) -> Iterator[str]:
        workload = self._workload
        for name in receipt.changed_inputs(workload, need_scratch=False):
            identity = workload.identities.get(name)
            if identity == FILES:
                present = workload.file_versions()
                for file, (key, version) in zip(workload.operation.files, present.items(), strict=False):
                    if receipt.inputs[name].get(key) != version:
                        yield f"{file.url}, which depends_on names, changed"
            elif identity == SCRATCH:
                yield "the result of an earlier stage changed"
            else:
                volume = workload.operation.versioned.get(identity or "")
                yield f"the input {volume.url} changed" if volume else "an input was replaced"
        for name in receipt.changed_outputs(workload, need_scratch=False):
            volume = workload.operation.versioned.get(workload.identities.get(name, ""))
            yield (
                f"the output {volume.url} was changed or removed, {_OVERWRITING}"
                if volume
                else "its scratch was changed"
            )

    def _elsewhere(self) -> str:
        operation = self._workload.operation
        own = {each.identity for each in operation.outputs}
        urls = [each.url for identity, each in operation.versioned.items() if each.store and identity not in own]
        named = ", ".join([*urls, *operation.urls][:_MOST_NAMED])
        return f"it was made from an input at another path than {named}; a run compares their checksums first"


def _differences(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    changed = [name for name in after if before.get(name, after[name]) != after[name]]
    # Each of these changes other hashes too.
    if decisive := [name for name in changed if name in ("the operation", "Python")]:
        changed = decisive
    changed = [name for name in changed if name != "the parameter kwargs"] or changed  # Each keyword has its own part.
    for name in changed:
        is_shown = not before[name].startswith("#") and not after[name].startswith("#")
        yield f"{name} changed" + f" from {before[name]} to {after[name]}" * is_shown
    if not changed:
        yield from (f"{name} is new" for name in after if name not in before)
        yield from (f"{name} is no longer used" for name in before if name not in after)
