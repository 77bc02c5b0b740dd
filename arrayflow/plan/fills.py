"""The fill value of a new target, which is what masked and unwritten elements read as."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.api.array import Array
from arrayflow.array.interpreting import coding_of
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError
from arrayflow.expr.node import Node, Read, ordered
from arrayflow.expr.volume import Computed
from arrayflow.formats.spec import Spec

_KEEP_NUMBERS = ("copy", "downsample", "pyramid")


def spec_of_expression(node: Node, is_masked: bool) -> Spec:
    """By default the fill is what the expression makes of its inputs' fills, so that a sparse array stays sparse.

    But nobody wants -100 outside a mask, and where NaN means missing, any number would pass for data.
    """
    spec, leaves = node.spec, (each.view for each in ordered([node]) if isinstance(each, Read))
    may_be_sparse = any(isinstance(base.volume, StoredVolume) for view in leaves for base in view.bases)
    if node.has_gaps and node.dtype.kind == "f" and (is_masked or not may_be_sparse):
        return replace(spec, fill_value=node.dtype.type(np.nan))
    is_number = node.dtype.kind in "iufcb" and spec.fill_value == spec.fill_value
    return replace(spec, fill_value=node.dtype.type(0)) if is_masked and is_number else spec


def with_default_fill(
    spec: Spec, source: View, builder: str, options: Mapping[str, Any], open_target: Callable[[], Array]
) -> Spec:
    """`spec`, which a target inherits from `source`, with the fill value that suits a mask or a region."""
    if options.get("mask") is not None:
        # NetCDF has no absent chunks, so its variables open with a fill of 0, which would unpack to `add_offset`.
        is_netcdf = spec.format == "netcdf" and builder in _KEEP_NUMBERS and spec.dtype == source.dtype
        missing = coding_of(source).missing if is_netcdf and options.get("dtype") is None else ()
        return replace(spec, fill_value=missing[0]) if missing else spec
    if options.get("region") is not None and isinstance(source.volume, Computed):
        # Another constant gives another fill, but the rest of the target must stay as it is.
        with suppress(ArrayflowError):
            earlier = open_target()
            return replace(spec, fill_value=earlier.fill_value) if earlier.dtype == spec.dtype else spec
    return spec
