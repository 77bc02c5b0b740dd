"""Rechunks a Zarr dataset or a NetCDF file, such as from maps to time series.

    python pipelines/beam_rechunk.py sst.nc out/series.zarr --chunks time=-1,latitude=8

Any other flag is Beam's. README.md has those for Dataflow.
"""

from __future__ import annotations

import argparse

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

import arrayflow as af


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--chunks", required=True, help="DIMENSION=N,...; -1 is all of it")
    parser.add_argument("--memory", default="2GiB", help="for each task; a worker runs one on each of its cores")
    args, beam_flags = parser.parse_known_args()

    chunks = {dim: int(size) for dim, _, size in (item.partition("=") for item in args.chunks.split(","))}
    plan = af.plan.copy(args.source, args.target, chunks=chunks, memory=args.memory)
    print(plan.explain())
    # A later --runner wins. With none at all, Beam would download one.
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_flags])) as pipeline:
        _ = pipeline | plan.to_beam() | "Print the report" >> beam.Map(print)


if __name__ == "__main__":
    main()
