"""Plans on files whose meaning the first release ignored. As a program, it runs them all, each in its own folder."""

import os
import warnings
from pathlib import Path

import arrayflow as af


def plan(builder, source, **options):
    return lambda target: getattr(af.plan, builder)(f"../{source}", target, **options)


def chain(first, builder, **options):
    return lambda target: getattr(af.plan, builder)(first(f"{target}-first"), target, **options)


WRONG = {
    "a glob": plan("copy", "days/day*.nc"),
    "a glob, appended": plan("append", "days/day*.nc", dim="time"),
    "a glob, reduced": plan("reduce", "days/day*.nc", dim="time"),
    "a glob with several packings": plan("copy", "packed/*.nc"),
    "labels": plan("pyramid", "labels.zarr", levels=2),
    "a fill value": plan("downsample", "gaps.nc/v", factors=2),
    "a fill value, reduced": plan("reduce", "gaps.nc/v", dim="y"),
    "a fill value, smoothed": plan("gaussian", "gaps.nc/v", sigma=1),
    "a fill value, segmented": plan("segment", "gaps.nc/v"),
    "a fill value, after a copy": chain(plan("copy", "gaps.nc/v"), "downsample", factors=2),
    "the default fill value": plan("downsample", "default.nc", factors=2),
    "a valid range": plan("downsample", "range.nc", factors=2),
    "packing, reduced": plan("reduce", "range.nc/v", method="max"),
    "categories": plan("downsample", "flags.nc", factors=2),
    "a GeoTIFF's no-data": plan("pyramid", "nodata.tif", levels=2),
    "bounds, areas and longitudes": plan("downsample", "model.nc", factors=2),
    "bounds in a pyramid": plan("pyramid", "model.nc", levels=3),
    "bounds, by month": plan("reduce", "model.nc", by="time.month", method="std"),
    "companions": plan("copy", "model.nc", variables="tas"),
    "batches": plan("copy", "batches.tif"),
    "ImageJ to precomputed": plan("pyramid", "imagej.tif", format="precomputed", levels=2),
    "ImageJ, copied to precomputed": plan("copy", "imagej.tif", format="precomputed"),
    "lifetimes": plan("pyramid", "flim.ome.tif", levels=2),
    "mixed units": plan("pyramid", "mixed.zarr", levels=2),
    "negative slices": plan("copy", "slices"),
    "an image's labels": plan("pyramid", "image.zarr", levels=2),
}
"""The release stored wrong values, or too few."""

MISPLACED = {
    "a GeoTIFF": plan("copy", "placed.tif"),
    "a GeoTIFF's pyramid": plan("pyramid", "placed.tif", levels=2, format="zarr2"),
    "a GeoTIFF in N5": plan("copy", "placed.tif", format="n5"),
    "a GeoTIFF, after a copy": chain(plan("copy", "placed.tif"), "segment", threshold=100),
    "a GeoTIFF, mapped": lambda target: af.plan.map_blocks(abs, "../nodata.tif", target),
    "ImageJ": plan("gaussian", "imagej.tif", sigma=1),
    "NIfTI": plan("copy", "flipped.nii"),
    "bounds that cannot be joined": plan("downsample", "cells.nc", factors=2),
    "copied labels": plan("copy", "labels.zarr"),
}
"""It stored the right values with the wrong coordinates or kind."""

RIGHT = {
    "no gaps": plan("downsample", "whole.nc/v", factors=2),
    "no gaps, in a pyramid": plan("pyramid", "whole.nc/v", levels=2),
    "no gaps, reduced": plan("reduce", "whole.nc/v", dim="y", method="max"),
    "no gaps, filtered": plan("median", "whole.nc/v", size=3),
    "no gaps, segmented": plan("segment", "whole.nc/v", threshold=100),
    "no default fill value": plan("downsample", "plain.nc", factors=2),
    "no default fill value, reduced": plan("reduce", "plain.nc", dim="y", method="sum"),
    "gaps in a dataset": plan("downsample", "gaps.nc", factors=2),
    "gaps with nodata=": plan("downsample", "gaps.nc/v", factors=2, nodata=-9999),
    "gaps, copied": plan("copy", "gaps.nc/v"),
    "categories, copied": plan("copy", "flags.nc"),
    "bounds, copied": plan("copy", "model.nc"),
    "a glob of one file": plan("copy", "days/day0*.nc"),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    root = Path.cwd()
    for name, build in (WRONG | MISPLACED | RIGHT).items():
        (root / name).mkdir()
        os.chdir(root / name)
        build("out").run()
