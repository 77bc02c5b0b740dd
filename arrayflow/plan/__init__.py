"""The builders. Each reads only metadata, writes nothing, and returns a Plan."""

from arrayflow.plan.append import append
from arrayflow.plan.copy import copy
from arrayflow.plan.downsample import downsample
from arrayflow.plan.jobs import job_schema, load
from arrayflow.plan.map_blocks import map_blocks
from arrayflow.plan.pyramid import pyramid
from arrayflow.plan.reduce import reduce
from arrayflow.plan.segment import segment
from arrayflow.plan.together import together

__all__ = [
    "append",
    "copy",
    "downsample",
    "job_schema",
    "load",
    "map_blocks",
    "pyramid",
    "reduce",
    "segment",
    "together",
]
