"""An array's attributes, as a dict that writes through to the store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from arrayflow.array.commit import edit_document, require_conditions
from arrayflow.array.stored import StoredVolume
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.zarr.attributes import RESERVED, attributes_in, attributes_key
from arrayflow.stores import Store


class Attributes(MutableMapping[str, Any]):
    """What the store held when this was made. Each change is a commit, so writers of other keys keep theirs."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._values: Document = {}
        if isinstance(volume, StoredVolume):
            document = read_document(volume.store, attributes_key(volume.spec.format)) or {}
            self._values = _public(attributes_in(document, volume.spec.format))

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
        volume.confirm()
        self._values = _public(edit_attributes(volume.store, volume.spec.format, edit))


def writable(volume: Volume) -> StoredVolume:
    if not isinstance(volume, StoredVolume):
        raise ConfigError(f"{volume.url} can only be read; copy it to Zarr with af.plan.copy, and write there")
    if not volume.writable:
        raise ConfigError(f"{volume.url} is open for reading; open it with mode='r+' to write")
    volume.store.check_writable()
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
    document = edit_document(store, attributes_key(format), lambda whole: edit(attributes_in(whole, format)))
    return attributes_in(document, format)


def _public(attributes: Document) -> Document:
    return {key: value for key, value in attributes.items() if key not in RESERVED}
