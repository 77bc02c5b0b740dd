"""The labelled blocks that a function gets, with their halos."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.halo import padded_reach, read_padded
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.datasets.foreign import ForeignVolume
from arrayflow.datasets.labelled import UNNAMED, as_xarray_dataset, is_labelled
from arrayflow.datasets.times import holds_times
from arrayflow.errors import ConfigError, require
from arrayflow.expr.halos import Haloed
from arrayflow.expr.node import Node, Reader
from arrayflow.geometry import Box
from arrayflow.identity.encoding import Named
from arrayflow.identity.fingerprint import fingerprint

Window = Mapping[str, range]
"""A block without its halo. It has the whole of a dimension that it does not name."""

_PROBE_ELEMENTS = 2**20


class _Input(NamedTuple):
    names: dict[str, str]  # of its variables, by their keys in `Blocks.views`
    attrs: dict[Any, Any]
    name: str | None  # of the one variable, if the function gets a DataArray


def joined(given: Sequence[Any]) -> Any:
    """One Dataset with the variables of all the inputs, under their keys."""
    xr = require("xarray", "xarray", "A labelled block")
    first, *others = datasets = list(map(as_xarray_dataset, given))
    try:
        xr.align(*datasets, join="exact", copy=False)
    except ValueError as error:
        raise ConfigError(
            f"the datasets do not lie on one grid ({error}); line them up first, as with xr.align"
        ) from None
    for number, each in enumerate(others, 1):
        first = first.assign_coords(
            {
                _key(number, name, each): each.variables[name]
                for name in each.coords
                if name not in first.dims or name not in first.coords
            }
        )
        first = first.assign({_key(number, name, each): each.variables[name] for name in each.data_vars})
    return first


def _key(number: int, name: str, dataset: Any) -> str:
    """The inputs share the coordinates of their dimensions, and no other variable."""
    return name if not number or name in dataset.dims else f"{name} of input {number + 1}"


@dataclass(frozen=True, slots=True)
class Blocks:
    views: dict[str, View]
    described: dict[str, tuple[dict[Any, Any], dict[Any, Any]]]  # each variable's attrs and encoding
    coordinates: frozenset[str]
    sizes: dict[str, int]
    halo: dict[str, int]
    modes: dict[str, str]
    cval: float
    inputs: list[_Input]

    @classmethod
    def of(
        cls,
        given: Sequence[Any],
        source: Any,
        halo: dict[str, int],
        modes: dict[str, str],
        cval: float,
        view_of: Callable[[str, Any], View],
    ) -> Blocks:
        """`source` is `joined(given)`."""
        xr, views = require("xarray", "xarray", "A labelled block"), {}
        for name, variable in source.variables.items():
            margin = halo.get(name, 0) if variable.dims == (name,) and variable.size else 0
            if margin and (variable.dtype.kind in "iuf" or holds_times(variable.values)):
                longer = xr.Variable(name, _continued(variable.values, margin, modes.get(name) == "wrap"))
                views[name] = View.of(ForeignVolume(name, longer)).move_to((-margin,))
            else:
                views[name] = view_of(name, variable)
        described = {name: (dict(each.attrs), dict(each.encoding)) for name, each in source.variables.items()}
        inputs = []
        for number, each in enumerate(given):
            own = as_xarray_dataset(each)
            names = {_key(number, name, own): name for name in own.variables}
            inputs.append(_Input(names, dict(own.attrs), None if own is each else str(each.name or UNNAMED)))
        return cls(views, described, frozenset(source.coords), dict(source.sizes), halo, modes, cval, inputs)

    @property
    def name(self) -> str | None:
        return self.inputs[0].name

    @property
    def parameters(self) -> object:
        others = list(map(tuple, self.inputs[1:]))
        attrs = fingerprint(
            [self.inputs[0].attrs, {name: attrs for name, (attrs, _) in self.described.items()}, *others]
        )
        halo, modes = sorted(self.halo.items()), sorted(self.modes.items())
        return Named(attrs=attrs, coords=sorted(self.coordinates), halo=halo, boundary=modes, cval=self.cval)

    def padded(self, dims: tuple[Any, ...], window: Window) -> Box:
        spans = [window.get(dim, range(self.sizes[dim])) for dim in dims]
        return Box((span.start for span in spans), (span.stop for span in spans)).grow(self.margins(dims))

    def margins(self, dims: tuple[Any, ...]) -> tuple[int, ...]:
        return tuple(self.halo.get(dim, 0) for dim in dims)

    def haloed(self, nodes: Sequence[Node], window: Window) -> list[Haloed]:
        """The block of each variable. `nodes` has one for each of the views."""
        return [
            Haloed(number, node, view.box, self.padded(view.frame.dims, window), self._modes(name))
            for number, (node, (name, view)) in enumerate(zip(nodes, self.views.items(), strict=True))
        ]

    def reach(self, window: Window) -> list[Box]:
        """For each variable, the box around all that its block is read from."""
        return [
            padded_reach(view.box, self.padded(view.frame.dims, window), self._modes(name))
            for name, view in self.views.items()
        ]

    def read(self, nodes: Sequence[Node], window: Window, read: Reader) -> list[Any]:
        """A block of each input."""
        values = {}
        for (name, view), each in zip(self.views.items(), self.haloed(nodes, window), strict=True):
            is_constant = "constant" in self._modes(name)
            constant = cast(np.asarray(self.cval), view.dtype, f"the halo of {name}") if is_constant else None
            values[name] = each.block(each.read(read), constant)
        return self._labelled(values)

    def probe(self, fn: Callable[..., Any], kwargs: Mapping[str, Any], setup: Callable[[], Any] | None) -> Any:
        """What the function makes of a small block of ones, which tells the variables of its results."""
        sizes = dict(self.sizes)
        for view in self.views.values():
            dims = tuple(map(str, view.frame.dims))
            while math.prod(sizes[dim] for dim in dims) > _PROBE_ELEMENTS:
                longest = max(dims, key=sizes.__getitem__)
                sizes[longest] = -(-sizes[longest] // 2)
        window, values = {dim: range(size) for dim, size in sizes.items()}, {}
        for name, view in self.views.items():
            box = self.padded(view.frame.dims, window)
            is_data = view.dtype.kind in "biufc" and (name not in self.coordinates or box.ndim > 1)
            values[name] = (
                np.ones(box.shape, view.dtype) if is_data else read_padded(view, box, self._modes(name), 0, IOContext())
            )
        blocks, more = self._labelled(values), dict(kwargs)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if inspect.isfunction(fn) and "box" in inspect.signature(fn).parameters:
                    more.setdefault("box", self.padded(tuple(sizes), window))
                result = fn(*(block.copy() for block in blocks), **more, **({"state": setup()} if setup else {}))
        except Exception as error:
            raise ConfigError(
                f"the function failed on a trial block of ones ({type(error).__name__}: {error}); mend it, or pass "
                "template= with the variables that it returns"
            ) from error
        return self.checked(result, blocks)

    def checked(self, result: Any, blocks: list[Any]) -> Any:
        """The result as a Dataset, which has to lie where the blocks do."""
        found = as_result(result, self.name)
        for dim in (dim for dim in found.dims if dim in self.sizes):
            block = next(each for each in blocks if dim in each.dims)
            own, given = found.indexes.get(dim), block.indexes.get(dim)
            is_moved = own is not None and given is not None and not own.equals(given)
            if is_moved or found.sizes[dim] != block.sizes[dim]:
                raise ConfigError(
                    f"the function changed the coordinate or length of {dim}; return the block's own, halo included"
                )
        return found

    def _modes(self, name: str) -> tuple[str, ...]:
        view = self.views[name]
        has_constant = name not in self.coordinates and view.dtype.kind in "biufc"
        has_constant = has_constant and (view.dtype.kind in "fc" or not math.isnan(self.cval))
        modes = (self.modes.get(str(dim), "reflect") for dim in view.frame.dims)
        return tuple("nearest" if mode == "constant" and not has_constant else mode for mode in modes)

    def _labelled(self, values: Mapping[str, NDArray[Any]]) -> list[Any]:
        xr, blocks = require("xarray", "xarray", "A labelled block"), []
        for names, attrs, only in self.inputs:
            variables = {
                name: xr.Variable(self.views[key].frame.dims, values[key], *self.described[key])
                for key, name in names.items()
            }
            coordinates = {name: variables.pop(name) for key, name in names.items() if key in self.coordinates}
            block = xr.Dataset(variables, coordinates, attrs)
            blocks.append(block if only is None else block[only])
        return blocks


def as_result(result: Any, name: str | None) -> Any:
    if not is_labelled(result):
        raise ConfigError(f"the function returned {type(result).__name__}; return an xarray Dataset or DataArray")
    return result if hasattr(result, "data_vars") else result.to_dataset(name=result.name or name or UNNAMED)


def _continued(values: NDArray[Any], margin: int, wraps: bool) -> NDArray[Any]:
    """A coordinate that goes on past both ends, so that it stays sorted and differences along it stay true."""
    count = len(values)
    if values.dtype.kind in "iuf":  # Small and unsigned types may not hold what lies beyond.
        values = values.astype(np.result_type(values.dtype, np.float16 if values.dtype.kind == "f" else np.int64))
    if count == 1:
        return np.repeat(values, 1 + 2 * margin)
    indices, first, last = np.arange(-margin, count + margin), values[1] - values[0], values[-1] - values[-2]
    if wraps:
        longer = values[indices % count] + indices // count * (values[-1] - values[0] + first)
    else:
        longer = (
            values[indices.clip(0, count - 1)] + indices.clip(None, 0) * first + (indices - count + 1).clip(0) * last
        )
    return np.asarray(longer, values.dtype)
