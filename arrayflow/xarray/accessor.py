"""`ds.arrayflow`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from arrayflow.api.plan import Plan
    from arrayflow.stores import Location


class Accessor:
    """The attribute `.arrayflow` of a Dataset or DataArray, which exists once `arrayflow.xarray` is imported.

    Example:
        >>> import xarray as xr
        >>> import arrayflow.xarray
        >>> celsius = xr.DataArray([0.0, 100.0], dims="x", name="temperature")
        >>> report = celsius.arrayflow.map_blocks(lambda block: block + 273, "kelvin.zarr").run()
        >>> af.open("kelvin.zarr/temperature").read().tolist()
        [273.0, 373.0]
    """

    def __init__(self, source: Any) -> None:
        self._source = source

    def map_blocks(self, fn: Callable[..., Any], *others: Any, target: Location | None = None, **keywords: Any) -> Plan:
        """Apply a function to each block of this object, and store the results as a Zarr dataset.

        Args:
            fn: Gets an object like this one, in memory and with its halo, where coordinates go on past the edges. It
                returns a Dataset or DataArray with the same coordinates. It gets the whole of any dimension that it
                removes. To learn what it returns, it is called once on a small block of ones.
            *others: More Datasets or DataArrays, or plans that write datasets. `fn` gets a block of each. Dimensions
                of one name must have the same coordinates in all of them.
            target: The path or URL of the Zarr group to write. It may also be the last of `others`.
            **keywords: Those of `af.plan.map_blocks`, with dicts by dimension, as in `halo={"lon": 2}` and
                `boundary={"lon": "wrap"}`. There are two more: `template`, an object like a result, which spares the
                trial call, and `encoding`, xarray's encoding for each variable of the result.

        Returns:
            A plan. Nothing is written until it runs.

        Example:
            >>> import xarray as xr
            >>> import arrayflow.xarray
            >>> ds = xr.Dataset({"rain": ("lon", [3.0, 0.0, 0.0, 0.0])})
            >>> def smooth(block):
            ...     return block.rolling(lon=3, center=True).mean()
            >>> plan = ds.arrayflow.map_blocks(smooth, "smooth.zarr", halo={"lon": 1}, boundary={"lon": "wrap"})
            >>> report = plan.run()
            >>> af.open("smooth.zarr/rain").read().tolist()
            [1.0, 1.0, 0.0, 1.0]
        """
        from arrayflow.plan.xarray_map import map_blocks

        if target is None and others:
            target, others = others[-1], others[:-1]
        return map_blocks(fn, [self._source, *others], target, **keywords)


xr.register_dataset_accessor("arrayflow")(Accessor)
xr.register_dataarray_accessor("arrayflow")(Accessor)
