"""Operations that make one step together, as those for the variables of a dataset do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from arrayflow.datasets.dataset import Dataset
from arrayflow.stores import Store

if TYPE_CHECKING:
    from arrayflow.runtime.operation import Operation


class Bundle(ABC):
    """Its operations all run if any is wanted, side by side, wave after wave."""

    source: str
    output: Dataset

    def __init__(self, name: str, store: Store, overwrite: bool = False) -> None:
        self.name, self.store, self.overwrite = name, store, overwrite
        self.step: str | None = None
        self.operations: list[Operation] = []

    @property
    def label(self) -> str:
        return self.step or self.name

    def add(self, operation: Operation, member: str, wave: int = 0) -> None:
        operation.bundle, operation.member, operation.wave = self, member, wave
        self.operations.append(operation)

    @abstractmethod
    def prepare(self) -> None:
        """Called before any operation opens its target."""

    def begin(self) -> None:  # noqa: B027
        """Called when all have claimed theirs, before any task runs."""

    @abstractmethod
    def finish(self) -> None:
        """Called when all have finished."""
