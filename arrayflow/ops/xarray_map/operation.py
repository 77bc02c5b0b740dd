"""The tasks of a labelled `map_blocks`. Each calls the function once, and writes its part of every result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.datasets.labelled import encoded
from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.grid import round_up
from arrayflow.ops.blocks import Sizing, grid_stage
from arrayflow.ops.xarray_map.blocks import Blocks, Window
from arrayflow.runtime.operation import Cost, Part, Stage, Task, TaskIO, UserFunctionOp
from arrayflow.runtime.target import Target

_ENCODING_BYTES = 28


class ResultVariable(NamedTuple):
    dims: tuple[str, ...]
    encoding: Mapping[str, Any]

    @property
    def HASHED_AS(self) -> str:
        return "Output(dims={dims}, encoding={encoding})"


@dataclass(eq=False, kw_only=True)
class XarrayMap(UserFunctionOp):
    blocks: Blocks
    variables: dict[str, ResultVariable]  # in the order of the targets
    cut: tuple[str, ...]  # the dimensions that blocks divide

    def needs(self, region: Box) -> list[Part]:
        return self.blocks.needs(self._window(region))

    def stages(self, region: Box) -> list[Stage]:
        sizing, block = self.sizing(), self.tiling["block"]
        grid = sizing.grid(block)
        each = sum(box.size * view.dtype.itemsize for view, box in self.needs(Box.of(sizing.cut(block))))
        written = sum(target.view.box.size * target.view.dtype.itemsize for target in self.targets)
        count, share = grid.restrict(region).count, region.size / max(self.main.box.size, 1)
        requests = count * len(self.sources) + int(share * sum(target.view.objects.count for target in self.targets))
        cost = Cost(block, sizing.peak(block), count * each, int(share * written), requests)
        return [grid_stage("map", grid, region, self._task, cost)]

    def sizing(self) -> Sizing:
        objects, dims = self.main.objects, self._dims
        whole = round_up(self.main.box.shape, objects.cell)
        unit = replace(
            objects, cell=tuple(c if d in self.cut else w for d, c, w in zip(dims, objects.cell, whole, strict=True))
        )
        largest = max(self.sources, key=lambda view: view.box.size)
        chunks = dict(zip(largest.frame.dims, largest.chunks.cell, strict=True))
        source = Grid(unit.bounds, tuple(map(chunks.get, dims, unit.cell)), unit.anchor)

        def memory(shape: Index) -> int:
            window = self._window(Box.of(shape))
            read = sum(self.blocks.padded(view.frame.dims, window).size * view.dtype.itemsize for view in self.sources)
            made = [
                (self._box(dims, target, window).grow(self.blocks.margins(dims)).size, target.view.dtype.itemsize)
                for (dims, _), target in zip(self.variables.values(), self.targets, strict=True)
            ]
            overhead = max(target.volume.write_overhead for target in self.targets) + largest.volume.read_overhead
            return (
                2 * read + sum(size * max(each, 8) for size, each in made) + _ENCODING_BYTES * max(made)[0] + overhead
            )

        return Sizing(unit, source, largest.dtype.itemsize, memory, self.blocks.margins(dims))

    def _task(self, box: Box) -> Task:
        window, first = self._window(box), self._window(self.region)
        # A result that lacks a dimension is the same all along it, and the first block there writes it.
        writes = {
            name: (target, self._box(output.dims, target, window))
            for (name, output), target in zip(self.variables.items(), self.targets, strict=True)
            if all(dim in output.dims or window[dim].start <= first[dim].start for dim in window)
        }

        def run(io: TaskIO) -> None:
            blocks = self.blocks.read(window, io.ctx)
            padded = self.blocks.padded(tuple(self.blocks.sizes), window)
            result = self.blocks.checked(self.call.invoke([each.copy() for each in blocks], padded, io.ctx), blocks)
            for name, (target, part) in writes.items():
                io.write(target.view, part, self._values(result, name, target, part))

        parts = tuple((target.view, part) for target, part in writes.values())
        return Task(box, run, parts, detail=[part for _, part in self.blocks.needs(window)])

    def _values(self, result: Any, name: str, target: Target, part: Box) -> Any:
        (dims, encoding), url = self.variables[name], target.volume.url
        padded = part.grow(self.blocks.margins(dims))
        if name not in result.variables or dict(result[name].sizes) != dict(zip(dims, padded.shape, strict=True)):
            raise ConfigError(f"the function did not return {name} on {dims}; it must return the same for every block")
        values = np.asarray(result.variables[name].transpose(*dims).values)[part.within(padded)]
        numbers, attrs = encoded(url, values, encoding)
        if attrs.get("units") != encoding.get("units"):
            raise ConfigError(f"the times for {url} are not whole {encoding.get('units')}; round them")
        return cast(numbers, target.view.dtype, url)

    @property
    def _dims(self) -> tuple[str, ...]:
        return next(iter(self.variables.values())).dims

    def _window(self, box: Box) -> Window:
        spans = zip(self._dims, box.start, box.stop, strict=True)
        return {dim: range(start, stop) for dim, start, stop in spans if dim in self.cut}

    def _box(self, dims: tuple[str, ...], target: Target, window: Window) -> Box:
        spans = [window.get(dim, range(size)) for dim, size in zip(dims, target.view.box.shape, strict=True)]
        return Box((span.start for span in spans), (span.stop for span in spans))
