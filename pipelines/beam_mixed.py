"""Mixes arrayflow's transforms with your own: filters blocks, counts their values, and makes a pyramid of the result.

    python pipelines/beam_mixed.py out/scan.ome.zarr out/mixed

It writes edges.zarr, edges.ome.zarr and histogram.csv in that folder. Any other flag is Beam's.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import scipy.ndimage
from apache_beam.options.pipeline_options import PipelineOptions

import arrayflow as af
from arrayflow.beam import ReadBlocks, WriteBlocks

SIGMA = 1


def find_edges(box: af.Box, values: Any) -> tuple[af.Box, Any]:
    """The box includes the halo, which WriteBlocks leaves out again."""
    return box, scipy.ndimage.gaussian_gradient_magnitude(values.astype("float32"), SIGMA)


def count_values(values: Any, step: int) -> Iterator[tuple[int, int]]:
    bins, counts = np.unique(values // step * step, return_counts=True)
    yield from zip(map(int, bins), map(int, counts), strict=True)  # NumPy's integers fail as keys.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source")
    parser.add_argument("folder")
    parser.add_argument("--step", type=int, default=100, help="the width of a bin of the histogram")
    args, beam_flags = parser.parse_known_args()

    source = af.open(args.source)
    try:
        edges = af.open(f"{args.folder}/edges.zarr", "r+")
    except af.NotFoundError:
        edges = af.create(f"{args.folder}/edges.zarr", like=source, dtype="float32")
    pyramid = af.plan.pyramid(edges, f"{args.folder}/edges.ome.zarr", levels=3)

    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_flags])) as pipeline:
        written = pipeline | ReadBlocks(source, halo=4 * SIGMA) | beam.MapTuple(find_edges) | WriteBlocks(edges)
        # Each of these waits until all is written.
        _ = written | pyramid.to_beam() | "Print the report" >> beam.Map(print)
        _ = (
            written
            | ReadBlocks(edges)
            | beam.Values()
            | beam.FlatMap(count_values, args.step)
            | beam.CombinePerKey(sum)
            | beam.MapTuple(lambda low, count: f"{low},{count}")
            | beam.io.WriteToText(f"{args.folder}/histogram.csv", shard_name_template="", header="from,count")
        )


if __name__ == "__main__":
    main()
