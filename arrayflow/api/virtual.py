"""An array that a function makes on demand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from arrayflow.api.array import Array
from arrayflow.array.creating import blank_spec
from arrayflow.array.specs import check_keywords, derive_spec
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.expr.virtual import Virtual
from arrayflow.geometry import Box
from arrayflow.geometry.axes import PerAxis

_KEYWORDS = ("dims", "origin", "voxel_size", "units", "translation", "kind", "fill_value")


def virtual(
    fn: Callable[[Box], ArrayLike],
    shape: int | Sequence[int],
    dtype: DTypeLike,
    chunks: PerAxis[int] | None = None,
    *,
    version: str | int | None = None,
    **coordinates: Any,
) -> Array:
    """Make a read-only array whose chunks a function computes when they are read.

    Args:
        fn: Gets the absolute Box of a chunk, and returns its values, or one value for all of it. It must be
            deterministic. The Arrays that it captures count as inputs of the plans that read the result.
        shape: The number of elements along each axis.
        dtype: The dtype that the function's results are cast to.
        chunks: The shape of the boxes that `fn` gets. By default, as for `af.create`.
        version: Stands for the function in plans. By default they go by its fingerprint, as `map_blocks` does.
        **coordinates: `dims`, `origin`, `voxel_size`, `units`, `translation`, `kind` and `fill_value`, as for
            `af.create`.

    Returns:
        A lazy Array.

    Example:
        >>> squares = af.virtual(lambda box: np.arange(box.start[0], box.stop[0]) ** 2, 10**6, "int64", chunks=100)
        >>> squares[1000:1002].read().tolist()
        [1000000, 1002001]
    """
    check_keywords("af.virtual", coordinates, _KEYWORDS)
    if not callable(fn):
        raise ConfigError("the first argument of af.virtual must be a function of a Box")
    spec = replace(
        derive_spec(blank_spec(shape, dtype), {**coordinates, "chunks": chunks}), format="virtual", keeps_chunks=True
    )
    return Array(View.of(Virtual(fn, spec, version)))
