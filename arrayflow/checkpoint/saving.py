"""The protocol by which ranks that share nothing but the store make one save.

Rank 0 gives the save a random name, and writes that in the step's record. In that save's folder, each rank leaves an
**offer** of what it holds, gets an **order** that says what to write, and reports when it is **done**. So all ranks of
a save were alive after it began, and nothing that an earlier save left is ever used.
"""

from __future__ import annotations

import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.checkpoint import trees
from arrayflow.checkpoint.folder import INDEX, SAVING, VERSION, WHOLE, Folder, Record, encoded
from arrayflow.checkpoint.leaves import bits_type
from arrayflow.checkpoint.parameters import Parameter, compression_entry
from arrayflow.checkpoint.partition import Partition
from arrayflow.checkpoint.snapshots import Snapshot
from arrayflow.errors import ArrayflowError, ConfigError, ConflictError, ExistsError, MissingRankError
from arrayflow.formats.compression import Compression
from arrayflow.formats.documents import Document, read_document
from arrayflow.geometry import Box
from arrayflow.identity.encoding import checksum
from arrayflow.stores import ABSENT, Store
from arrayflow.stores.concurrency import cores, each_result, for_each

T = TypeVar("T")

_RANKS = "_ranks"
_FAILED, _ENDED = f"{_RANKS}/failed.json", f"{_RANKS}/ended.json"
_KINDS = {kind.__name__: kind for kind in (ConfigError, MissingRankError)}


@dataclass
class Host:
    folder: Folder
    step: int
    snapshot: Snapshot
    rank: int
    world: int
    timeout: float
    attempt: str | None
    compression: Compression | None
    keep: int | None
    _save: str = ""  # the name of the save that this host has joined
    _is_member: bool = False
    _hint: str = ""
    _told: Exception | None = None  # a failure that another rank reported
    _shunned: set[str] = field(default_factory=set)
    _nonce: str = field(default_factory=lambda: uuid.uuid4().hex)

    def run(self) -> None:
        try:
            self._run()
        except Exception as error:
            if self._save and self.world > 1:
                with suppress(ArrayflowError):
                    self._fail(error)
            raise
        finally:
            self.snapshot.pieces.clear()

    def _run(self) -> None:
        self._write(self._wait(self._order, "offer"))
        self._wait(self._is_published, "done")

    def _order(self) -> Document | None:
        """This host's order, or None if it has none yet.

        The record may still name a save whose ranks are dead, so until it has an order the host joins whichever save
        the record names.
        """
        record = self._unpublished()
        if record.state != SAVING or record.save in self._shunned:
            return None
        if record.facts.get("attempt") != self.attempt:
            self._hint = f"; the last that it began has attempt={record.facts.get('attempt')}, not {self.attempt}"
            return None
        if record.save != self._save:
            if self.folder.home(self.step, record.save).head(_ENDED).version:
                self._shunned.add(record.save)
                return None
            self._save, self._hint = record.save, ""
            self._is_member = self._join(record)
        self._check(_ENDED)  # Trust only rank 0's failure: another rank's may be from a dead save.
        return read_document(self._home, self._key("order", self.rank)) if self._is_member else None

    def _join(self, record: Record) -> bool:
        try:
            if (world := record.facts.get("world")) != self.world:
                raise ConfigError(f"world={self.world} here, but {world} on rank 0; make them equal")
            self._put(self._home, self._key("offer", self.rank), {"nonce": self._nonce, "tree": self.snapshot.tree})
        except ConflictError:
            self._fail(ConflictError("two processes have this rank; end those of an earlier start"))
        except ConfigError as error:
            self._fail(error)
        else:
            return True
        return False

    def _write(self, order: Document) -> None:
        sums: dict[str, dict[str, str]] = {piece["array"]["path"]: {} for piece in order["pieces"]}

        def write(item: tuple[Document, Any]) -> None:
            piece, values = item
            parameter, box = Parameter(draft, piece["array"]), Box(*piece["box"])
            if not any(box.start):
                parameter.describe()
            if box.size:
                sums[piece["array"]["path"]].update(parameter.write(box, values))

        waiting = [(each, self.snapshot.values(tuple(each["leaf"]), Box(*each["box"]))) for each in order["pieces"]]
        self.snapshot.pieces.clear()  # So each array's memory is free once it is written.
        waiting.sort(key=lambda item: item[1].nbytes)
        # The largest and the smallest in turn: large ones keep the cores busy while small ones wait for the store.
        turns = (waiting.pop(0 if n % 2 else -1) for n in range(len(waiting)))
        with self._home.draft() as draft:
            for_each(write, turns, max(cores(), min(draft.write_concurrency, 8)))
        self._put(self._home, self._key("done", self.rank), sums)

    def _is_published(self) -> bool:
        record = self.folder.record(self.step)
        if record.save != self._save or record.state not in (SAVING, WHOLE):
            raise self._overtaken()
        if record.state == SAVING:
            self._check(_ENDED if self.rank else _FAILED)
        return record.state == WHOLE

    def _wait(self, look: Callable[[], T | None], kind: str) -> T:
        """Poll `look` until it returns something. A timeout names the ranks whose message of that `kind` is missing."""
        started = time.monotonic()
        while not (found := look()):
            if (waited := time.monotonic() - started) > self.timeout:
                missing = (self._missing(kind) if self._save else []) or [0]
                listed = ", ".join(map(str, missing[:20])) + f" and {len(missing) - 20} more" * (len(missing) > 20)
                raise MissingRankError(
                    f"step {self.step} of {self.folder.store.url} is not saved: "
                    f"rank{'s' * (len(missing) > 1)} {listed} "
                    f"did not {'begin' if kind == 'offer' else 'finish'} within {self.timeout:g} s; "
                    f"see that every rank saves this step, or raise timeout={self._hint}"
                )
            time.sleep(min(0.005 + waited / 10, 1))
        return found

    def _missing(self, kind: str) -> list[int]:
        names = set(self._home.names(f"{_RANKS}/{kind}"))
        return [rank for rank in range(self.world) if f"{rank}.json" not in names]

    def _check(self, key: str) -> None:
        if failure := read_document(self._home, key):
            self._told = _KINDS.get(failure["kind"], ConflictError)(failure["message"])
            raise self._told

    def _fail(self, error: Exception) -> None:
        """Report a failure, so that the others stop waiting.

        A rank tells rank 0, which tells the rest. Only the first failure is kept.
        """
        is_known = error is self._told or isinstance(error, MissingRankError)
        message = str(error) if is_known else f"rank {self.rank} gave up the save: {error}"
        with suppress(ConflictError):
            self._put(self._home, _FAILED if self.rank else _ENDED, {"kind": type(error).__name__, "message": message})

    def _unpublished(self) -> Record:
        if (record := self.folder.record(self.step)).state == WHOLE:
            raise ExistsError(f"{self.folder.store.url} has step {self.step} already; save under another step")
        return record

    def _overtaken(self) -> ConflictError:
        return ConflictError(
            f"another save has taken over step {self.step} of {self.folder.store.url}, or pruned it; give each job a "
            "folder of its own, and each of its processes a rank="
        )

    @property
    def _home(self) -> Store:
        return self.folder.home(self.step, self._save)

    @staticmethod
    def _key(kind: str, rank: int) -> str:
        return f"{_RANKS}/{kind}/{rank}.json"

    @staticmethod
    def _put(home: Store, key: str, document: Document) -> None:
        """Messages are not synced: after a power cut, nobody is waiting for them."""
        commit(home.child("", durable=False), key, encoded(document), IOContext(threads=1), pinned=Stamp(ABSENT))


class Leader(Host):
    """Rank 0, which also hands out the orders, publishes and prunes."""

    def _run(self) -> None:
        earlier, old = self.folder.saves(self.step), self._unpublished()
        try:
            record = self.folder.replace(old, SAVING, self._nonce, world=self.world, attempt=self.attempt)
        except ConflictError:
            raise self._overtaken() from None
        self._save = self._nonce
        # From the top, so that the folders down to the save's are synced too.
        commit(
            self.folder.store, f"data/{self.step}/{self._save}/save.json", encoded(record.facts), IOContext(threads=1)
        )
        self._put(self._home, self._key("offer", 0), {"nonce": self._nonce, "tree": self.snapshot.tree})
        tree, orders = self._orders(dict(enumerate(offer["tree"] for offer in self._gather("offer"))))
        self._each(lambda rank: self._put(self._home, self._key("order", rank), orders[rank]), range(1, self.world))
        for save in earlier:
            self.folder.home(self.step, save).clear()
        self._write(orders[0])

        index = encoded({"version": VERSION, "step": self.step, "tree": self._summed(tree, self._gather("done"))})
        commit(self._home, INDEX, index, IOContext(threads=1))
        self._is_published()
        try:
            self.folder.replace(record, WHOLE, self._save, checksum=checksum(index))
        except ConflictError:
            raise self._overtaken() from None
        home, self._save = self._home, ""
        try:
            home.clear(_RANKS)
            if self.keep:
                self.folder.prune(self.step, self.keep)
        except ArrayflowError as error:
            raise type(error)(f"step {self.step} is saved, but older files could not be removed: {error}") from error

    def _gather(self, kind: str) -> list[Document]:
        self._wait(lambda: self._is_published() or not self._missing(kind), kind)
        messages = self._each(lambda rank: read_document(self._home, self._key(kind, rank)), range(self.world))
        if None in messages:
            raise self._overtaken()
        return messages

    def _orders(self, offers: dict[int, trees.Node]) -> tuple[trees.Node, list[Document]]:
        orders: list[Document] = [{"pieces": []} for _ in range(self.world)]
        loads, names = Counter[int](), set[str]()

        def place(path: trees.Path, held: dict[int, Any]) -> Document:
            first, facts = next(iter(held.items()))
            for rank, other in held.items():
                if (other["shape"], other["dtype"]) != (facts["shape"], facts["dtype"]):
                    raise ConfigError(
                        f"{trees.named(path)} is {facts['dtype']} {tuple(facts['shape'])} on rank {first}, but "
                        f"{other['dtype']} {tuple(other['shape'])} on rank {rank}; "
                        "give each part as a Shard of one array"
                    )
            shape, itemsize = tuple(facts["shape"]), bits_type(facts["dtype"]).itemsize
            partition = Partition(path, shape, {r: [Box(*box) for box in each["boxes"]] for r, each in held.items()})
            entry = {name: facts[name] for name in ("shape", "dtype", "scalar")} | {
                "path": _folder_name(path, names),
                "chunks": partition.chunks(itemsize),
                "compression": compression_entry(self.compression),
            }
            for rank, box in partition.writers(itemsize, loads) or [(first, Box.of(shape))]:
                orders[rank]["pieces"].append({"leaf": path, "array": entry, "box": (box.start, box.stop)})
            return entry

        return trees.merge(offers, place), orders

    def _summed(self, tree: trees.Node, reports: list[Document]) -> trees.Node:
        def add(entry: Document) -> None:
            known = {key: value for report in reports for key, value in report.get(entry["path"], {}).items()}
            entry["checksums"] = Parameter(self._home, entry).checksums(known)

        self._each(add, [node["array"] for _, node in trees.leaves(tree) if "array" in node])
        return tree

    def _each(self, work: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
        return list(each_result(work, list(items), self.folder.store.read_concurrency))


def _folder_name(path: trees.Path, taken: set[str]) -> str:
    """A folder name from a parameter's keys, which is unique even on a file system that ignores case."""
    stem = name = re.sub(r"[^a-z0-9_.]+", "_", ".".join(map(str, path)).lower())[-120:].strip("_.") or "array"
    if name in taken or name.endswith((".json", "__tmp", "__lock", "__tag")):
        name = f"{stem}-{len(taken)}"
    taken.add(name)
    return name
