"""The OME-Zarr group around a pyramid's levels."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from arrayflow.array.attributes import edit_attributes
from arrayflow.array.creating import encoded_group, erase, is_occupied, write_metadata
from arrayflow.array.opening import levels_around
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, CorruptDataError, ExistsError
from arrayflow.formats import ome
from arrayflow.formats.nodes import METADATA_KEYS, read_node
from arrayflow.formats.spec import WRITABLE_FORMATS, Spec
from arrayflow.runtime.target import Target, refuse
from arrayflow.stores import Store


@dataclass(frozen=True, slots=True)
class Image:
    store: Store
    paths: tuple[str, ...]
    specs: tuple[Spec, ...]
    method: str
    base: Target | None  # level 0, unless that is the source

    def check(self) -> bool:
        """Refuse a place that is taken, or with `overwrite` say that it has to be cleared."""
        return self.base is not None and refuse(self.store, self._obstacle(self.base), self.base.overwrite)

    def prepare(self) -> None:
        if self.check():
            erase(self.store)
        if read_node(self.store) is None:
            with suppress(ExistsError):
                write_metadata(self.store, self.specs[0].format, encoded_group(self.specs[0].format))

    def publish(self) -> None:
        """List the levels. This comes last, so that no viewer shows one that is not written yet."""
        format = self.specs[0].format
        edit_attributes(self.store, format, lambda attrs: ome.write_levels(attrs, self.paths, self.specs, self.method))

    def _obstacle(self, base: Target) -> str | None:
        members = set(self.store.names()) - set(METADATA_KEYS)
        if not is_occupied(self.store):
            return None
        try:
            node = read_node(self.store)
        except CorruptDataError:
            return "damaged metadata"
        if node is None or not node.is_group or (members and self.paths[0] not in members):
            return "data that no arrayflow pyramid created"
        return f"a {node.format} group" if node.format != self.specs[0].format else base.obstacle()


def image_around(view: View) -> tuple[Store, list[str]]:
    """The group that `view` is level 0 of, and the paths of the levels that it lists."""
    store, spec = view.volume.store, view.volume.spec
    whole = view.map == view.map.identity(spec.box) and not view.casts
    if store is not None and whole and spec.format in WRITABLE_FORMATS:
        image, group = levels_around(store, spec.format), store.parent()
        if image is not None and image[2] == 0:
            return image[0], [level.path for level in image[1]]
        if image is None and group is not None and store.name == "0":
            if spec.format == "zarr3" and not all(spec.frame.dims):
                raise ConfigError(f"OME-Zarr 0.5 needs names on the axes of {store.url}; create it with dims=")
            return group, ["0"]
    raise ConfigError(
        f"{view.volume.url} is not the whole of level 0 of a multiscale image, so there is none to add levels to; "
        "give pyramid a target"
    )
