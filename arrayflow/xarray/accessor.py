"""`ds.arrayflow`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from arrayflow.runtime.plan import Plan
    from arrayflow.stores import Location


class Accessor:
    """`ds.arrayflow` of a Dataset or DataArray, once `arrayflow.xarray` is imported."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def map_blocks(self, fn: Callable[..., Any], target: Location, **keywords: Any) -> Plan:
        """The plan that writes `fn(block)` for each block as a Zarr dataset.

        `fn` gets an object like this one, in memory and with its halo, where coordinates go on past the edges. It
        returns a Dataset or DataArray with the same coordinates. It gets the whole of a dimension that it removes.
        To learn what it returns, it is called once on a small block of ones.

        Args:
            keywords: those of `af.plan.map_blocks`, with dicts by dimension, as in `halo={"lon": 2}` and
                `boundary={"lon": "wrap"}`. Also `template=`, an object like a result, which spares the trial call,
                and `encoding=`, xarray's encoding for each variable of the result.
        """
        from arrayflow.plan.labelled import map_blocks

        return map_blocks(fn, self._source, target, **keywords)


xr.register_dataset_accessor("arrayflow")(Accessor)
xr.register_dataarray_accessor("arrayflow")(Accessor)
