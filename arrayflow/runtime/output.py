"""What the runtime needs to know about anything that an operation writes, be it an array or a table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from arrayflow.errors import TargetExistsError
from arrayflow.geometry import Box
from arrayflow.stores import Store, Version


class Output(ABC):
    __slots__ = ()
    overwrite: bool

    @property
    @abstractmethod
    def store(self) -> Store:
        """Its own folder, which also holds its receipts."""

    @property
    def folder(self) -> Store:
        """What the user named, and `overwrite` deletes."""
        return self.store

    @property
    def objects(self) -> Store:
        """Where its chunks or files are."""
        return self.store

    @property
    @abstractmethod
    def url(self) -> str: ...

    @property
    @abstractmethod
    def identity(self) -> str:
        """Its name in receipts."""

    @property
    @abstractmethod
    def description(self) -> str:
        """For `explain()`."""

    @property
    @abstractmethod
    def box(self) -> Box:
        """The box that the operation's region and tasks lie in."""

    @property
    @abstractmethod
    def placement(self) -> tuple[object, ...]:
        """Where `box` lies in what is stored. It is part of fingerprints, and of the name of the scratch folder."""

    @property
    def is_whole(self) -> bool:
        """False if it is a slice of a stored array."""
        return True

    @property
    @abstractmethod
    def object_bytes(self) -> int:
        """The most memory that one of its objects is expected to take."""

    @abstractmethod
    def meaning(self) -> tuple[object, ...]:
        """What stands for it in a fingerprint. Its URL is left out, so that it can be moved."""

    @abstractmethod
    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        """The present versions of those of its objects."""

    @abstractmethod
    def stored_box(self, region: Box) -> Box:
        """That part of `box`, in indices that mean the same to every operation that writes here."""

    def whole_objects(self, stored: Box) -> Box:
        """Grow a box from `stored_box` to the edges of the chunks or shards that it touches."""
        return stored

    def lost_metadata(self) -> str | None:
        """The URL of its metadata, if a plan created that and it is gone."""
        return None

    @abstractmethod
    def obstacle(self) -> str | None:
        """What is in its place, unless the place is free or holds an earlier output that this one continues."""

    def check(self) -> bool:
        """Refuse a place that is taken, or with `overwrite` say that it has to be cleared."""
        return refuse(self.folder, self.obstacle(), self.overwrite)

    @abstractmethod
    def prepare(self) -> None:
        """Create it, if it does not exist. Any number of runs may do this at once."""


def refuse(store: Store, obstacle: str | None, overwrite: bool) -> bool:
    if obstacle and not overwrite:
        raise TargetExistsError(
            f"the target {store.url} holds {obstacle}; choose another target, or pass overwrite=True to delete it"
        )
    return obstacle is not None
