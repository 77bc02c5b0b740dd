"""The pipelines, and the arrays that they must leave."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage as ndi

import arrayflow as af
from arrayflow import samples

NAMES = ("chain", "pyramid", "segment", "formats", "in-place", "crops", "objects", "meshes", "expression")
OUTPUTS = {"chain": ["smooth", "slices", "half"], "pyramid": ["image/0", "image/1", "image/2"], "segment": ["labels"]}
OUTPUTS["formats"] = ["blocks.n5", "hashed", "scales", "scales/2_2_2"]
OUTPUTS["expression"] = ["scaled", "projection", "spots"]
OUTPUTS["objects"] = ["blended", "basins", "grown"]


def values():
    data = ndi.uniform_filter(np.random.default_rng(0).integers(0, 200, (8, 16, 24)), 2).astype("uint8")
    data[:4, :8, :16] = 0  # Chunks that are absent.
    return data


@dataclass(frozen=True)
class Pipeline:
    name: str
    folder: str
    options: dict | None = None

    def start(self, data):
        url = f"{self.folder}/source"
        af.create(url, data.shape, dtype=data.dtype, chunks=(4, 8, 8), storage_options=self.options)[...] = data

    def array(self, name):
        return af.open(f"{self.folder}/{name}", "r+", storage_options=self.options)

    def plan(self):
        source, at, common = f"{self.folder}/source", f"{self.folder}/{{}}".format, {"storage_options": self.options}
        if self.name == "pyramid":
            return af.plan.pyramid(source, at("image"), levels=3, chunks=4, block=8, **common)
        if self.name == "segment":
            return af.plan.segment(source, at("labels"), threshold=110, block=8, **common)
        if self.name == "formats":
            blocks = af.plan.copy(source, at("blocks.n5"), block=8, **common)
            hashing = {"hash": "murmurhash3_x86_128", "shard_bits": 2}
            hashed = af.plan.copy(
                blocks.output[[7, 5, 0, 2]], at("hashed"), chunks=(4, 8, 8), sharding=hashing, **common
            )
            return af.plan.pyramid(hashed, at("scales"), levels=2, shards=None, **common)
        if self.name == "objects":
            blended = af.plan.blend(np.sqrt, source, at("blended"), patch=(8, 10, 14), overlap=4, block=16, **common)
            basins = af.plan.watershed(blended, at("basins"), min_size=40, block=16, **common)
            grown = af.plan.watershed(source, at("grown"), seeds=basins, block=16, **common)
            return af.plan.measure(grown, at("table"), block=16, **common)
        if self.name == "meshes":
            levels = af.plan.copy(af.lazy(af.open(source, **common)) // 16, at("levels"), block=16, **common)
            large = af.plan.relabel(levels, at("large"), mapping={5: 6}, min_size=30, block=16, **common)
            return af.plan.mesh(large, at("meshes"), chunks=16, **common)
        if self.name == "crops":
            labels = af.plan.segment(source, at("labels"), threshold=130, block=16, **common)
            return af.plan.crops(labels, at("crops"), image=source, margin=1, block=(8, 8, 16), **common)
        if self.name == "expression":
            raw = af.lazy(af.open(source, **common))
            low, high = np.percentile(raw, [5, 95])
            scaled = (raw.map_blocks(ndi.maximum_filter, halo=1, kwargs={"size": 3}) - low) / (high - low)
            stored = af.plan.store({at("scaled"): scaled, at("projection"): (scaled - raw.mean(0)).max(0)}, **common)
            return af.plan.together(stored, af.plan.segment(raw > high, at("spots"), block=16, **common))
        if self.name == "in-place":
            return af.plan.map_blocks(_plus_one, source, source, block=8, **common)
        smooth = af.plan.map_blocks(
            ndi.maximum_filter, source, at("smooth"), halo=1, kwargs={"size": 3}, block=8, **common
        )
        # So small a budget sends the rechunk through scratch.
        slices = af.plan.copy(smooth, at("slices"), chunks=(1, 16, 24), memory=2000, **common)
        return af.plan.downsample(slices, at("half"), factors=2, chunks=2, shards=4, **common)

    def results(self):
        if self.name == "meshes":
            return [array for _, mesh in sorted(self.plan().output.items()) for array in mesh]
        if self.name == "crops":
            table = samples.open(f"{self.folder}/crops", storage_options=self.options)
            return [np.asarray(row[name]) for row in table.stream() for name in table.columns]
        return [self.array(name).read() for name in OUTPUTS.get(self.name, ["source"])]


def _plus_one(block):
    return block + 1


def fault_free(name):
    pipeline = Pipeline(name, f"memory://fault-free/{name}")
    pipeline.start(values())
    pipeline.plan().run()
    return pipeline.results()
