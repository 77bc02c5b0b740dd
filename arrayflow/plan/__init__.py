"""The builders. Each reads only metadata, writes nothing, and returns a Plan.

Other packages add builders through the entry point group `arrayflow.operations`.
"""

from typing import TYPE_CHECKING

# A line `import NAME as NAME` here makes a builder public, a step of job files and a command.
from arrayflow.plan import registry
from arrayflow.plan.agglomerate import agglomerate as agglomerate
from arrayflow.plan.agglomerate import region_graph as region_graph
from arrayflow.plan.append import append as append
from arrayflow.plan.blend import blend as blend
from arrayflow.plan.collect import collect as collect
from arrayflow.plan.copy import copy as copy
from arrayflow.plan.crops import crops as crops
from arrayflow.plan.downsample import downsample as downsample
from arrayflow.plan.expressions import compute as compute
from arrayflow.plan.expressions import store as store
from arrayflow.plan.filters import distance as distance
from arrayflow.plan.filters import gaussian as gaussian
from arrayflow.plan.filters import median as median
from arrayflow.plan.filters import morphology as morphology
from arrayflow.plan.jobs import job_schema as job_schema
from arrayflow.plan.jobs import load as load
from arrayflow.plan.map_blocks import map_blocks as map_blocks
from arrayflow.plan.measure import measure as measure
from arrayflow.plan.mesh import mesh as mesh
from arrayflow.plan.mosaic import mosaic as mosaic
from arrayflow.plan.overlay import overlay as overlay
from arrayflow.plan.pyramid import pyramid as pyramid
from arrayflow.plan.reduce import reduce as reduce
from arrayflow.plan.relabel import relabel as relabel
from arrayflow.plan.resample import resample as resample
from arrayflow.plan.segment import segment as segment
from arrayflow.plan.segment_with import segment_with as segment_with
from arrayflow.plan.together import together as together
from arrayflow.plan.watershed import watershed as watershed

if not TYPE_CHECKING:  # A type checker goes by the imports, and so still finds a misspelt name.
    __all__ = registry.register(globals())
    __getattr__ = registry.attribute

    def __dir__() -> list[str]:
        return sorted({*globals(), *registry.names()})
