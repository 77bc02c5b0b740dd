"""Writes a multiscale image.

    python pipelines/beam_pyramid.py scan.tif out/scan.ome.zarr --levels 4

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
    parser.add_argument("--levels", type=int, help="with level 0; by default, until a level fits in a chunk")
    parser.add_argument("--chunk", type=int, default=64, help="the side of a chunk")
    args, beam_flags = parser.parse_known_args()

    plan = af.plan.pyramid(args.source, args.target, levels=args.levels, chunks=args.chunk)
    print(plan.explain())
    # A later --runner wins. With none at all, Beam would download one.
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_flags])) as pipeline:
        _ = pipeline | plan.to_beam() | "Print the report" >> beam.Map(print)


if __name__ == "__main__":
    main()
