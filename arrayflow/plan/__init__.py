"""The builders. Each reads only metadata, writes nothing, and returns a Plan."""

from arrayflow.plan.append import append
from arrayflow.plan.blend import blend
from arrayflow.plan.copy import copy
from arrayflow.plan.downsample import downsample
from arrayflow.plan.expressions import compute, store
from arrayflow.plan.filters import distance, gaussian, median, morphology
from arrayflow.plan.ingest.crops import crops
from arrayflow.plan.jobs import job_schema, load
from arrayflow.plan.map_blocks import map_blocks
from arrayflow.plan.measure import measure
from arrayflow.plan.overlay import overlay
from arrayflow.plan.pyramid import pyramid
from arrayflow.plan.reduce import reduce
from arrayflow.plan.relabel import relabel
from arrayflow.plan.segment import segment
from arrayflow.plan.segment_with import segment_with
from arrayflow.plan.together import together
from arrayflow.plan.watershed import watershed

__all__ = [
    "append",
    "blend",
    "compute",
    "copy",
    "crops",
    "distance",
    "downsample",
    "gaussian",
    "job_schema",
    "load",
    "map_blocks",
    "measure",
    "median",
    "morphology",
    "overlay",
    "pyramid",
    "reduce",
    "relabel",
    "segment",
    "segment_with",
    "store",
    "together",
    "watershed",
]
