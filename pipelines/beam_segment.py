"""Labels the connected components of a volume, across all of its blocks.

    python pipelines/beam_segment.py out/scan.ome.zarr out/labels.zarr --threshold 9000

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
    parser.add_argument("--threshold", type=float, required=True)
    parser.add_argument("--min-size", type=int, default=0, help="drop objects of fewer voxels")
    args, beam_flags = parser.parse_known_args()

    plan = af.plan.segment(args.source, args.target, threshold=args.threshold, min_size=args.min_size)
    print(plan.explain())
    # A later --runner wins. With none at all, Beam would download one.
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_flags])) as pipeline:
        _ = pipeline | plan.to_beam() | "Print the report" >> beam.Map(print)


if __name__ == "__main__":
    main()
