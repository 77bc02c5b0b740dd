"""The last step before values are stored: a checked cast, and a mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.expr.mask import Keep, Mask, masked
from arrayflow.expr.node import Need, Node, Reader, Values, compact
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index


class AsStored(Node):
    """A node's values as an array of `spec` holds them, with its fill value wherever the mask is zero.

    Where the mask keeps nothing of a block, the input is neither read nor computed.
    """

    name = "as stored"
    depends_on_shape = False
    is_cheap = True

    def __init__(
        self, node: Node, spec: Spec, url: str, rounding: bool, mask: Mask | None = None, zeros: Node | None = None
    ) -> None:
        """`zeros` gives the values of the mask's view, and `url` names the array in errors."""
        self.mask, self.url, self._rounding, self._stored = mask, url, rounding, spec
        self.label, self.whole_axes = "mask" if mask else "", node.whole_axes
        fill = node.fill
        if fill is not None:
            try:
                fill = cast(np.asarray(fill, node.dtype), spec.dtype, url, rounding=rounding)
            except ValueError:
                fill = None
        if mask and fill is not None and not spec.is_fill(fill):
            fill = None
        meaning = mask and (mask.parameters, mask.view.meaning, spec.origin, spec.fill_value)
        super().__init__([node, *([zeros] if zeros else [])], (rounding, meaning), spec=spec, fill=fill)

    def needs(self, box: Box) -> list[Need]:
        return [*([(1, self._cells(self.mask, box))] if self.mask else []), (0, box)]

    def compute(self, box: Box, read: Reader) -> Values:
        keep: Keep | None = np.ones((), bool)
        if self.mask:
            keep = self.mask.spread(read(1, self._cells(self.mask, box)), box.shift(self.spec.origin))
        if keep is None:
            return self._stored.all_fill(box.shape)
        return np.broadcast_to(as_stored(read(0, box), keep, self._stored, self.url, self._rounding), box.shape)

    def memory(self, box: Box) -> int:
        """That of the mask itself is left to `Mask.memory`."""
        before, after = self.inputs[0].dtype, self.dtype
        if not self.inputs[0].casts_result:
            return 0  # The function's own estimate has room for this.
        casting = 0 if before == after else before.itemsize + after.itemsize + 3
        return box.size * (casting + max(before.itemsize, after.itemsize) * bool(self.mask))

    def _cells(self, mask: Mask, box: Box) -> Box:
        return mask.needs(box.shift(self.spec.origin))[1].shift(-first for first in mask.view.box.start)

    def _layout(self) -> tuple[Grid, Index]:
        return self.inputs[0].grid, self.inputs[0].halo


def as_stored(values: Values, keep: Keep, spec: Spec, url: str, rounding: bool) -> Any:
    """The values as the dtype of `spec`, with its fill value where they are not kept. They may need broadcasting."""
    # Masked elements are zeroed first, since they need not fit the dtype.
    values = masked(compact(values), keep, np.zeros((), values.dtype))
    return masked(cast(values, spec.dtype, url, rounding=rounding), keep, spec.fill_value)
