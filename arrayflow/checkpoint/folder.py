"""The folder of all steps. Each step has a small record that holds its state, and changes only by conditional writes.

A save first puts its own name in the record, which stops any earlier save of that step from being published. A save's
files are removed only after the record has stopped naming it as saving or whole.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.errors import ConfigError, ConflictError, CorruptDataError
from arrayflow.formats.documents import LIMIT, Document, parse_document
from arrayflow.identity.encoding import checksum
from arrayflow.stores import Store, Version
from arrayflow.stores.concurrency import each_result

VERSION = 1
SAVING, WHOLE, REMOVED = "saving", "whole", "removed"
INDEX = "index.json"

_SAVE = re.compile(r"[0-9a-f]{32}")
_NUMBER = r"(0|[1-9][0-9]*)"


@dataclass(frozen=True, slots=True)
class Record:
    step: int
    version: Version  # of the object
    state: str = REMOVED
    save: str = ""  # the name of its folder
    facts: Document = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Folder:
    store: Store

    def record(self, step: int) -> Record:
        entry, url = self.store.get(_key(step), slice(LIMIT)), self.store.locate(_key(step))
        if not entry.version:
            return Record(step, entry.version)
        facts: Document = {}
        with suppress(CorruptDataError):
            facts = parse_document(entry.data, url)
        if isinstance(facts.get("version"), int) and facts["version"] > VERSION:
            raise CorruptDataError(f"a newer arrayflow wrote {url}; upgrade arrayflow")
        if facts.get("state") not in (SAVING, WHOLE, REMOVED) or not _SAVE.fullmatch(str(facts.get("save"))):
            raise CorruptDataError(f"{url} is no record of a checkpoint; restore it, or delete it to give up that step")
        return Record(step, entry.version, facts["state"], facts["save"], facts)

    def replace(self, old: Record, state: str, save: str, **facts: Any) -> Record:
        """Write a step's new record. Raises ConflictError if the stored record is no longer `old`."""
        facts = {"version": VERSION, "state": state, "save": save, **facts}
        stamp = commit(self.store, _key(old.step), encoded(facts), IOContext(threads=1), pinned=Stamp(old.version))
        return Record(old.step, stamp.version, state, save, facts)

    def listed(self) -> list[int]:
        return _numbers(self.store.names("steps"), r"\.json")

    def published(self) -> list[int]:
        return [record.step for record in self._records(self.listed()) if record.state == WHOLE]

    def home(self, step: int, save: str) -> Store:
        return self.store.child(f"data/{step}/{save}")

    def saves(self, step: int) -> list[str]:
        return list(filter(_SAVE.fullmatch, self.store.names(f"data/{step}")))

    def index(self, record: Record) -> Document:
        home = self.home(record.step, record.save)
        entry = home.get(INDEX, slice(LIMIT))
        if checksum(entry.data) != record.facts.get("checksum"):
            raise CorruptDataError(f"{home.locate(INDEX)} is missing, or does not match its checksum")
        return parse_document(entry.data, home.locate(INDEX))

    def prune(self, newest: int, keep: int) -> None:
        """Remove the older steps beyond `keep`, and what killed saves and prunings of older steps have left."""
        older = sorted(step for step in {*self.listed(), *_numbers(self.store.names("data"))} if step < newest)
        whole = [record.step for record in self._records(older) if record.state == WHOLE]
        kept = whole[max(len(whole) - keep + 1, 0) :]
        for step in (step for step in older if step not in kept):
            saves, record = self.saves(step), self.record(step)  # In this order, so that no later save is listed.
            if record.state == WHOLE and step not in whole:
                continue  # It has just been published.
            with suppress(ConflictError):
                if record.state != REMOVED:
                    record = self.replace(record, REMOVED, record.save)
                for save in saves:
                    self.home(step, save).clear()
                if record.version:
                    self.store.delete(_key(step), expect=record.version)
                self.store.drop_folder(f"data/{step}")

    def _records(self, steps: list[int]) -> Iterable[Record]:
        return each_result(self.record, steps, self.store.read_concurrency)


def encoded(document: Document) -> bytes:
    data = json.dumps(document, separators=(",", ":")).encode()
    if len(data) > LIMIT:
        raise ConfigError("the description of the tree is over the limit of 64 MiB; put large plain values in arrays")
    return data


def _key(step: int) -> str:
    return f"steps/{step}.json"


def _numbers(names: list[str], suffix: str = "") -> list[int]:
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(_NUMBER + suffix, name)))
