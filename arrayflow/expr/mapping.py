"""A function on blocks, with a halo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.array.halo import padded_reach
from arrayflow.array.specs import checked_dims
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, each_index
from arrayflow.expr.halos import Haloed
from arrayflow.expr.node import Need, Node, Planner, Reader, Values, compact
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Dims, Grid, Index
from arrayflow.geometry.axes import find_axes, per_axis, whole_numbers
from arrayflow.geometry.boundary import boundary_mode
from arrayflow.identity.encoding import Named, encode
from arrayflow.stores import Store

AxisMap = tuple[int | None, ...]
"""For each axis of the result, the source's axis, or None for a new one."""


@dataclass(frozen=True, slots=True)
class Blocking:
    """How the blocks that a function gets relate to those that it returns. Its boxes are absolute."""

    source: Box
    result: Spec
    axes: AxisMap
    halo: Index
    modes: tuple[str, ...]
    constants: list[Any]  # for each source, what lies beyond an edge whose mode is "constant"
    trim: bool
    per: Index

    @classmethod
    def of(
        cls,
        sources: Sequence[Spec],
        *,
        halo: Any = 0,
        boundary: Any = "reflect",
        cval: Any = 0,
        trim: Any = True,
        new_axes: Any = None,
        drop_axes: Any = None,
        per: Any = None,
        dims: Any = None,
    ) -> Blocking:
        """From the keywords of `map_blocks`."""
        names = sources[0].frame.dims
        apart, dropped = find_axes("per", per, names), find_axes("drop_axes", drop_axes, names)
        halos = whole_numbers("halo", per_axis("halo", halo, names, [0] * len(names), (*apart, *dropped)), 0)
        if set(apart) & set(dropped) or any(halos[axis] for axis in (*apart, *dropped)):
            raise ConfigError("an axis can have only one of a halo, per= and drop_axes=")
        modes = tuple(map(boundary_mode, per_axis("boundary", boundary, names, ["reflect"] * len(names), apart)))
        constants = [cast(np.asarray(cval), s.dtype, "cval")[()] if "constant" in modes else None for s in sources]
        axes, result = _result_spec(sources[0], apart, dropped, new_axes or {}, dims)
        return cls(sources[0].box, result, axes, halos, modes, constants, trim, apart)

    def giving(self, dtype: np.dtype[Any]) -> Blocking:
        return replace(self, result=self.result.with_dtype(dtype))

    @property
    def dropped(self) -> Index:
        return tuple(axis for axis in range(self.source.ndim) if axis not in self.axes)

    def settings(self, call: Call, rounding: bool, mask: object) -> Named:
        """What stands for the mapping in a fingerprint."""
        return Named(
            kwargs=call,
            halo=self.halo,
            boundary=self.modes,
            cval=encode(self.constants),
            trim=self.trim,
            axes=self.axes,
            per=self.per,
            dtype=rounding,
            mask=mask,
        )

    def under(self, box: Box) -> Box:
        """The source's elements under a box of the result."""
        core = self.source
        for start, stop, axis in zip(box.start, box.stop, self.axes, strict=True):
            if axis is not None:
                core = core.with_axis(axis, start, stop)
        return core

    def over(self, core: Box) -> Box:
        """The result's elements over a box of the source."""
        whole = self.result.box
        return Box(self.in_result(core.start, whole.start), self.in_result(core.stop, whole.stop))

    def in_result(self, values: Index, for_new: Index) -> Index:
        """A value for each of the source's axes, put in the order of the result's."""
        return tuple(other if axis is None else values[axis] for axis, other in zip(self.axes, for_new, strict=True))

    def reach(self, box: Box) -> Box:
        """The smallest box of the source that holds all that a box of the result is made from."""
        core = self.under(box)
        return padded_reach(self.source, core.grow(self.halo), self.modes) if box.size else core


class MapBlocks(Node):
    """Calls a function on each box that is asked for, with its halo.

    Args:
        inputs: Nodes of one shape.
        rounding: Whether the user asked for the result's dtype, so that fractions may be cut off.
        working: The bytes that the function is known to take, for each element that it gets.
        label: The name of the builder, if the function is one of ours.
    """

    name = "map_blocks"
    depends_on_shape = False

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Node],
        blocking: Blocking,
        *,
        rounding: bool,
        working: int = 0,
        files: Sequence[Store] = (),
        resources: Mapping[str, Any] | None = None,
        fill: Any = None,
        label: str | None = None,
    ) -> None:
        self.call, self.function, self.blocking, self.files = call, call.function, blocking, tuple(files)
        self.resources, self.rounding, self._working = resources or {}, rounding, working
        self.label, self._is_builtin = label or f"map_blocks({call.function.name})", label is not None
        self.own_halo = blocking.in_result(blocking.halo, (0,) * len(blocking.axes))
        self.whole_axes = tuple(axis for axis, old in enumerate(blocking.axes) if old is None)
        new_sizes = [blocking.result.shape[axis] for axis in self.whole_axes]
        parameters = blocking.settings(call, rounding, None), blocking.source.start, new_sizes, [f.url for f in files]
        super().__init__(inputs, parameters, spec=blocking.result, fill=fill)
        if fill is None:  # Its target then takes the source's fill value, which most functions leave as it is.
            self.spec = replace(self.spec, fill_value=blocking.result.fill_value)

    def needs(self, box: Box) -> list[Need]:
        return [need for each in self._haloed(self._padded(box)) for need in each.needs]

    def memory(self, box: Box) -> int:
        padded = self._padded(box)
        blocks = sum(each.memory for each in self._haloed(padded))
        return blocks + padded.size * self._working + self._result_memory(box)

    def result_bytes(self, box: Box) -> int:
        return box.grow(self.own_halo).size * self.dtype.itemsize  # It is a view of what the function returned.

    def compute(self, box: Box, read: Reader) -> Values:
        blocking, padded = self.blocking, self._padded(box)
        inputs = self._haloed(padded)
        found = [each.read(read) for each in inputs]
        known = self._known_as(box, padded, found, read)
        if known in read.memo:
            return np.broadcast_to(read.memo[known], box.shape)
        blocks = [each.block(found.pop(0), constant) for each, constant in zip(inputs, blocking.constants, strict=True)]
        box = box.shift(blocking.result.origin)
        values = (
            self._each_index(blocks, padded, box, read) if blocking.per else self._called(blocks, padded, box, read)
        )
        # A function is deterministic, so what it made of one uniform block it will make of all that are alike.
        if known and (first := values[(slice(1),) * values.ndim].copy()).tobytes() * values.size == values.tobytes():
            read.memo[known] = first
        return values

    def planned(self, planner: Planner) -> Node:
        """Halos add up along a chain. Once they would be most of a block, the input is stored instead."""
        if not any(self.own_halo) or planner.bears_halo(self):
            return self
        reason = f"{self.label} would compute it several times over, for its halo"
        return self.with_inputs([planner.keep(each, reason) if any(each.halo) else each for each in self.inputs])

    def _result_memory(self, box: Box) -> int:
        return 2 * self.result_bytes(box)

    def _padded(self, box: Box) -> Box:
        return self.blocking.under(box.shift(self.blocking.result.origin)).grow(self.blocking.halo)

    def _haloed(self, padded: Box) -> list[Haloed]:
        bounds, modes = self.blocking.source, self.blocking.modes
        return [Haloed(number, each, bounds, padded, modes) for number, each in enumerate(self.inputs)]

    def _known_as(self, box: Box, padded: Box, found: list[list[Values]], read: Reader) -> object:
        """A key for the result, if each input is one value all over and nothing else can vary."""
        blocking, values = self.blocking, []
        if self.call.takes_box or self.call.function.captured or self.dtype.kind not in "biufcmM":
            return None
        for parts, constant in zip(found, blocking.constants, strict=True):
            if any(part.flags.writeable or compact(part).size != 1 for part in parts):
                return None
            values.append({compact(part).tobytes() for part in parts})
            values[-1] |= set() if constant is None or blocking.source.contains(padded) else {constant.tobytes()}
        if any(len(each) > 1 for each in values):
            return None
        return self.key, tuple(read.ctx.files().items()), box.shape, padded.shape, *(each.pop() for each in values)

    def _each_index(self, blocks: list[Values], padded: Box, box: Box, read: Reader) -> Values:
        blocking, out = self.blocking, None
        for part in each_index(box, tuple(map(blocking.axes.index, blocking.per))):
            window = blocking.under(part).grow(blocking.halo)
            inputs = [block[window.within(padded)].squeeze(blocking.per) for block in blocks]
            values = self._called(inputs, window, part, read)
            out = np.empty(box.shape, values.dtype) if out is None else out
            out = out.astype(np.result_type(out, values), copy=False)
            out[part.within(box)] = values
        assert out is not None
        return out

    def _called(self, blocks: list[Values], padded: Box, box: Box, read: Reader) -> Values:
        blocking = self.blocking
        result = blocking.over(padded if blocking.trim else blocking.under(box))
        shape = tuple(n for n, axis in zip(result.shape, blocking.axes, strict=True) if axis not in blocking.per)
        values: Values = self.call(blocks, padded, shape, read.ctx).reshape(result.shape)[box.within(result)]
        if not self.casts_result:
            return values
        # Other nodes may keep or change the result, while a model may use its buffer again.
        own = cast(values, self.dtype, f"the result of {self.label}", rounding=self.rounding)
        is_new = own is not values or self._is_builtin or any(np.may_share_memory(own, each) for each in blocks)
        return own if is_new else own.copy()

    def _layout(self) -> tuple[Grid, Index]:
        blocking, first, zeros = self.blocking, self.inputs[0], (0,) * self.ndim
        whole = tuple(max(n, 1) for n in self.shape)
        grid = Grid(self.box, blocking.in_result(first.grid.cell, whole), blocking.in_result(first.grid.anchor, zeros))
        return grid, blocking.in_result(tuple(map(max, zip(*(each.halo for each in self.inputs), strict=True))), zeros)


def _result_spec(
    spec: Spec, per: Index, dropped: Index, new_axes: Mapping[str, int], wanted: Any
) -> tuple[AxisMap, Spec]:
    """New axes go after the leading axes of `per`, unless `wanted`, the result's dims, places them."""
    kept = [axis for axis in range(len(spec.shape)) if axis not in dropped]
    if not isinstance(new_axes, Mapping) or set(new_axes) & {spec.frame.dims[axis] for axis in kept}:
        raise ConfigError(f"new_axes={new_axes!r} must be a dict of names that the source does not have, and sizes")
    sizes = dict(zip(new_axes, whole_numbers("new_axes", new_axes.values(), 1), strict=True))
    lead = next((i for i, axis in enumerate(kept) if axis not in per), len(kept))
    order: list[int | str] = [*kept[:lead], *sizes, *kept[lead:]]
    if sizes and wanted is not None and set(sizes) <= set(names := checked_dims(wanted, len(order))):
        rest = iter(kept)
        order = [name if name is not None and name in sizes else next(rest) for name in names]
    axes = tuple(axis if isinstance(axis, int) else None for axis in order)

    def along(values: Index, new: Mapping[str, int]) -> Index:
        return tuple(values[axis] if isinstance(axis, int) else new[axis] for axis in order)

    dims: Dims = tuple(spec.frame.dims[axis] if isinstance(axis, int) else axis for axis in order)
    return axes, replace(
        spec,
        shape=along(spec.shape, sizes),
        chunks=along(spec.chunks, sizes),
        shards=spec.shards and along(spec.shards, sizes),
        origin=along(spec.origin, dict.fromkeys(sizes, 0)),
        frame=replace(spec.frame.take(axes), dims=checked_dims(wanted or dims, len(dims))),
    )
