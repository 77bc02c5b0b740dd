"""The builders. Each reads only metadata, writes nothing, and returns a Plan."""

from arrayflow.plan.copy import copy
from arrayflow.plan.downsample import downsample
from arrayflow.plan.jobs import load
from arrayflow.plan.map_blocks import map_blocks
from arrayflow.plan.pyramid import pyramid
from arrayflow.plan.segment import segment
from arrayflow.plan.together import together

__all__ = ["copy", "downsample", "load", "map_blocks", "pyramid", "segment", "together"]
