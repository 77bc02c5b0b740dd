"""The operation that writes one coarser array."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from arrayflow.expr.coarsening import Coarsen
from arrayflow.expr.node import Node
from arrayflow.expr.storing import AsStored
from arrayflow.expr.volume import node_of_view
from arrayflow.geometry import Box
from arrayflow.ops.cascade import Cascade
from arrayflow.ops.write import stored_in
from arrayflow.runtime.operation import Operation, Part
from arrayflow.runtime.stage import Stage


@dataclass(eq=False, kw_only=True)
class Downsample(Operation):
    cascade: Cascade

    def needs(self, region: Box) -> list[Part]:
        mask = self.cascade.result_mask
        return [(self.cascade.source, self.cascade.reads([region])), *([mask.needs(region)] if mask else [])]

    def fused(self) -> Node | None:
        """As in a Cascade, a wider target gets the mean that it can hold, not one rounded to the source's type."""
        cascade, url, spec = self.cascade, self.main.volume.url, self.main.spec
        if cascade.downsampler.method == "stride":
            return None
        node, rounding = node_of_view(cascade.source), cascade.downsampler.rounding
        if node.dtype != spec.dtype and (np.can_cast(node.dtype, spec.dtype) or spec.dtype.kind in "fc"):
            node = AsStored(node, node.spec.with_dtype(spec.dtype), url, rounding)
        return stored_in(
            self.main, Coarsen(node, cascade.factors[0], cascade.downsampler), rounding, cascade.result_mask
        )

    def stages(self, region: Box) -> list[Stage]:
        return [self.cascade.stage("reduce", self.tiling["block"], [region], self.budget)]
