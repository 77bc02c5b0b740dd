"""An array's attributes, as a dict that writes through to the store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from arrayflow.array.commit import edit_document, require_conditions
from arrayflow.array.consolidation import refresh
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError
from arrayflow.formats.attributes import LINKS, RESERVED, attributes_key, read_attributes, write_attributes
from arrayflow.formats.documents import Document, read_document
from arrayflow.stores import Store


class Attributes(MutableMapping[str, Any]):
    """The attributes as they were when this object was made.

    Each change is committed at once, and merged so that other writers' keys are kept.
    """

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._values: Document = dict(volume.described_by.attributes)
        if isinstance(stored := volume.described_by, StoredVolume):
            document = read_document(stored.home, attributes_key(stored.spec.format)) or {}
            self._values = read_attributes(document, stored.spec.format)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        if key not in self._values:
            raise KeyError(key)
        self._edit(lambda attributes: attributes.pop(key, None))

    def update(self, other: Any = (), /, **more: Any) -> None:
        changes = checked_attributes(dict(other, **more))
        self._edit(lambda attributes: attributes.update(changes))

    def __repr__(self) -> str:
        return repr(self._values)

    def _edit(self, edit: Callable[[Document], object]) -> None:
        volume = writable(self._volume)
        require_conditions(volume.store, "changing attributes", "pass attrs= when the array is created")
        volume.confirm(())
        self._values = edit_attributes(volume.home, volume.spec.format, edit)
        refresh(volume.store, volume.spec.format)


def source_attributes(view: View) -> dict[str, Any]:
    """The attributes of a view's volume. For a plan's output, these are the ones that the plan will give it."""
    volume = view.volume
    if planned := view.planned_metadata:
        return {**volume.attributes, **planned.attributes}
    links = LINKS if volume.spec.format == "precomputed" else ()
    return {**volume.attributes, **{name: value for name, value in Attributes(volume).items() if name not in links}}


def writable(volume: Volume) -> StoredVolume:
    """Return the volume if it is a stored array that may be changed, and raise ConfigError if not."""
    volume.check_writable()
    if not isinstance(volume, StoredVolume):
        given = volume.url if volume.inputs else "one in a transaction"
        raise ConfigError(f"this takes a stored array or a slice of one, not {given}; give the array itself")
    return volume


def checked_attributes(attributes: Any) -> Document:
    if not hasattr(attributes, "keys") or not all(isinstance(key, str) for key in attributes):
        raise ConfigError(f"attrs must be a dict whose keys are text, not {attributes!r}")
    for key in RESERVED:
        if key in attributes:
            raise ConfigError(f"the attribute {key!r} holds the array's coordinates; use another name")
    return dict(attributes)


def edit_attributes(store: Store, format: str, edit: Callable[[Document], object]) -> Document:
    """Commit a change to the attributes of an array or group."""

    def change(document: Document) -> None:
        edit(attributes := read_attributes(document, format))
        write_attributes(document, format, attributes)

    return read_attributes(edit_document(store, attributes_key(format), change), format)
