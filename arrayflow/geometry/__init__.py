"""Boxes, grids and index maps: frozen values, with no I/O."""

from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.frame import Dims, Frame
from arrayflow.geometry.grid import Grid
from arrayflow.geometry.indexmap import IndexMap, Ranges

__all__ = ["Box", "Dims", "Frame", "Grid", "Index", "IndexMap", "Ranges"]
