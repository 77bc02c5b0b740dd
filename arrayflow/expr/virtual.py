"""The volume behind `af.virtual`."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrayflow.array.casting import cast
from arrayflow.array.io_context import IOContext
from arrayflow.array.masked import unmasked
from arrayflow.array.patches import as_slices
from arrayflow.array.strips import pieces
from arrayflow.array.view import Part, View
from arrayflow.errors import ConfigError
from arrayflow.expr.functions import FunctionVolume, UserFunction
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Ranges
from arrayflow.identity.encoding import digest


class Virtual(FunctionVolume):
    def __init__(self, function: Callable[[Box], ArrayLike], spec: Spec, version: str | int | None) -> None:
        self.spec, self.function = spec, UserFunction(function, version=version, is_hashed_alone=True)
        self.url = f"<virtual {getattr(function, '__name__', 'array')}>"
        self.identity = digest(self.url, spec.box, spec.chunks, str(spec.dtype))

    @property
    def inputs(self) -> tuple[View, ...]:  # type: ignore[override]
        return self.function.captured

    @property
    def functions(self) -> list[UserFunction]:
        return [self.function]

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        return self.identity, self.function.latest_version(), [view.volume.meaning() for view in self.inputs]

    def under(self, ranges: Ranges) -> list[Part]:
        return [(view, view.box) for view in self.inputs]

    @property
    def read_overhead(self) -> int:
        return 3 * math.prod(self.spec.chunks) * self.spec.dtype.itemsize

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        grid = Grid.over(self.spec.box, self.spec.chunks)
        for piece in pieces(ranges, grid.cell)[1]:
            ctx.check()
            box = grid.box(piece.cell)
            result = self.function(ctx, None, box)
            if result is None or np.shape(result) not in (box.shape, ()):
                found = "None" if result is None else f"shape {np.shape(result)}"
                raise ConfigError(f"the function of {self.url} returned {found} for {box}; return shape {box.shape}")
            values = np.broadcast_to(cast(unmasked(result), self.spec.dtype, self.url), box.shape)
            out[piece.places] = values[as_slices(piece.ranges)]
