"""`engine="arrayflow"`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint


class Backend(BackendEntrypoint):  # type: ignore[misc]
    """Opens lazily whatever `af.open` does, as the variable "data", and Zarr groups and NetCDF files as datasets.

    Many NetCDF files, as a glob, a folder or a list, are one dataset. `xr.open_dataset` also takes `level=`,
    `series=`, `concat_dim=`, `group=` and `storage_options=`. `xr.open_datatree` gives a node for each
    level of a pyramid, and for each group.
    """

    description = "Zarr, OME-Zarr, N5, Neuroglancer precomputed, NetCDF, HDF5, TIFF and NIfTI through arrayflow"
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        concat_characters: Any = True,
        decode_coords: Any = True,
        use_cftime: Any = None,
        decode_timedelta: Any = None,
        group: str | None = None,
        level: int | None = None,
        series: int | None = None,
        concat_dim: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Any:
        from arrayflow.xarray.lazy import lazy_dataset
        from arrayflow.xarray.nodes import open_node

        dropped = [drop_variables] if isinstance(drop_variables, str) else list(drop_variables or ())
        return lazy_dataset(
            open_node(
                filename_or_obj, group, storage_options, dropped, level=level, series=series, concat_dim=concat_dim
            ),
            drop_variables=dropped,
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            concat_characters=concat_characters,
            decode_coords=decode_coords,
            use_cftime=use_cftime,
            decode_timedelta=decode_timedelta,
        )

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        group: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **decoding: Any,
    ) -> dict[str, Any]:
        from arrayflow.xarray.lazy import lazy_dataset
        from arrayflow.xarray.nodes import open_tree

        nodes = open_tree(filename_or_obj, group, storage_options)
        return {path: lazy_dataset(dataset, **decoding) for path, dataset in nodes.items()}

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> Any:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))
