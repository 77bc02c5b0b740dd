"""`engine="arrayflow"`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint


class Backend(BackendEntrypoint):  # type: ignore[misc]
    """The xarray backend behind `engine="arrayflow"`. It opens everything lazily.

    Whatever `af.open` reads becomes a dataset with the one variable "data". Zarr groups and NetCDF files open as
    datasets, and many NetCDF files, as a glob, a folder or a list, open as one dataset. `xr.open_dataset` also takes
    `level=`, `series=`, `concat_dim=`, `group=` and `storage_options=`. `xr.open_datatree` gives a node for each level
    of a pyramid, and for each group.

    Example:
        >>> import xarray as xr
        >>> af.create("scan.n5", (2, 3), dtype="uint8", dims=("y", "x"))[...] = 7
        >>> int(xr.open_dataset("scan.n5", engine="arrayflow")["data"].sum())
        42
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
        """Open one dataset. xarray calls this for `xr.open_dataset(..., engine="arrayflow")`.

        Args:
            filename_or_obj: A path, a URL, an Array, or many NetCDF files as a glob, a folder or a list.
            drop_variables: The names of variables to leave out.
            mask_and_scale, decode_times, concat_characters, decode_coords, use_cftime, decode_timedelta: How to decode
                CF conventions, as for `xr.decode_cf`.
            group: The path of a group inside the file or store.
            level: The level of a multiscale image, as for `af.open`.
            series: One of the images in a TIFF file or an OME-Zarr group, as for `af.open`.
            concat_dim: The dimension along which to join many NetCDF files.
            storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

        Returns:
            A Dataset whose variables are read when they are used.

        Example:
            >>> import xarray as xr
            >>> report = af.plan.pyramid(np.ones((8, 8)), "scan.ome.zarr", levels=2, dims=("y", "x")).run()
            >>> dict(xr.open_dataset("scan.ome.zarr", engine="arrayflow", level=1).sizes)
            {'y': 4, 'x': 4}
        """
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
        """Open each group or pyramid level as a dataset. xarray calls this for `xr.open_groups`.

        Args:
            filename_or_obj: A path or a URL.
            group: The path of the group to start from; by default the root.
            storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.
            **decoding: `drop_variables`, and the other keywords of `xr.decode_cf`.

        Returns:
            A dict of lazy Datasets by their paths, in which "/" is the group to start from.

        Example:
            >>> import xarray as xr
            >>> report = af.plan.pyramid(np.ones((8, 8)), "scan.ome.zarr", levels=2, dims=("y", "x")).run()
            >>> list(xr.open_groups("scan.ome.zarr", engine="arrayflow"))
            ['/', '/0', '/1']
        """
        from arrayflow.xarray.lazy import lazy_dataset
        from arrayflow.xarray.nodes import open_tree

        nodes = open_tree(filename_or_obj, group, storage_options)
        return {path: lazy_dataset(dataset, **decoding) for path, dataset in nodes.items()}

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> Any:
        """Open groups or pyramid levels as a tree. xarray calls this for `xr.open_datatree`.

        Args:
            filename_or_obj: A path or a URL.
            **keywords: Those of `open_groups_as_dict`.

        Returns:
            A lazy DataTree, with a node for each group and for each level of a pyramid.

        Example:
            >>> import xarray as xr
            >>> report = af.plan.pyramid(np.ones((8, 8)), "scan.ome.zarr", levels=2, dims=("y", "x")).run()
            >>> xr.open_datatree("scan.ome.zarr", engine="arrayflow")["1/data"].shape
            (4, 4)
        """
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))
