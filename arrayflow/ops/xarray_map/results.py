"""Writes each variable of the Datasets that a function returns to an array of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.datasets.labelled import encoded
from arrayflow.errors import ConfigError
from arrayflow.expr.node import Values
from arrayflow.geometry import Box, Index
from arrayflow.ops.write import Sink, Write
from arrayflow.ops.xarray_map.blocks import Window
from arrayflow.ops.xarray_map.node import MapDataset
from arrayflow.runtime.operation import Part
from arrayflow.runtime.stage import TaskIO
from arrayflow.runtime.target import Target

_ENCODING_BYTES = 28


class ResultVariable(NamedTuple):
    dims: tuple[str, ...]
    encoding: Mapping[str, Any]

    @property
    def HASHED_AS(self) -> str:
        return "Output(dims={dims}, encoding={encoding})"


@dataclass(eq=False, kw_only=True)
class WriteVariables(Write):
    node: MapDataset
    variables: dict[str, ResultVariable]  # in the order of the targets

    def parts(self, box: Box) -> dict[str, tuple[Target, Box]]:
        """What a block writes of each variable."""
        window, first = self.node.window(box), self.node.window(self.region)
        # A result that lacks a dimension is the same all along it, and the first block there writes it.
        return {
            name: (target, _part(output.dims, target, window))
            for (name, output), target in zip(self.variables.items(), self.targets, strict=True)
            if all(dim in output.dims or window[dim].start <= first[dim].start for dim in window)
        }

    def writes(self, box: Box) -> tuple[Part, ...]:
        return tuple((target.view, part) for target, part in self.parts(box).values())

    def extent(self, box: Box) -> object:
        return self.node.blocks.reach(self.node.window(box))

    def held_bytes(self, block: Index, tile: Index) -> int:
        window = self.node.window(Box.of(block))
        made = [
            (_part(dims, target, window).grow(self.node.blocks.margins(dims)).size, target.view.dtype.itemsize)
            for (dims, _), target in zip(self.variables.values(), self.targets, strict=True)
        ]
        return sum(size * max(each, 8) for size, each in made) + _ENCODING_BYTES * max(made)[0]

    def sink(self, box: Box, io: TaskIO) -> Sink:
        return _Variables(self, io)

    def stored(self, result: Any, name: str, target: Target, part: Box) -> Values:
        """That part of a variable of the result, as its target holds it."""
        (dims, encoding), url = self.variables[name], target.volume.url
        padded = part.grow(self.node.blocks.margins(dims))
        if name not in result.variables or dict(result[name].sizes) != dict(zip(dims, padded.shape, strict=True)):
            raise ConfigError(f"the function did not return {name} on {dims}; it must return the same for every block")
        values = np.asarray(result.variables[name].transpose(*dims).values)[part.within(padded)]
        numbers, attrs = encoded(url, values, encoding)
        if attrs.get("units") != encoding.get("units"):
            raise ConfigError(f"the times for {url} are not whole {encoding.get('units')}; round them")
        return cast(numbers, target.view.dtype, url)


class _Variables(Sink):
    operation: WriteVariables

    def add(self, tile: Box, values: Iterator[Values]) -> None:
        (result,) = next(values).flat[0]
        for name, (target, part) in self.operation.parts(tile).items():
            self.io.write(target.view, part, self.operation.stored(result, name, target, part))


def _part(dims: tuple[str, ...], target: Target, window: Window) -> Box:
    spans = [window.get(dim, range(size)) for dim, size in zip(dims, target.view.box.shape, strict=True)]
    return Box((span.start for span in spans), (span.stop for span in spans))
