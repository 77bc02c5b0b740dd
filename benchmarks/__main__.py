"""Runs arrayflow and its peers on the same jobs, and checks the ratios against our goals."""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from statistics import geometric_mean

from benchmarks import report, speed
from benchmarks.climate import CODE
from benchmarks.jobs import CLIMATE_GOAL, JOBS
from benchmarks.volume import FLYEM, Volumes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--jobs", default="", metavar="REGEX", help="only those whose name matches")
    parser.add_argument("--volume", default=str(FLYEM / "slices"), help="PNG slices, or anything that af.open reads")
    parser.add_argument("--labels", default=str(FLYEM / "bodies.npz"), help="the same, for the mode jobs")
    parser.add_argument("--shape", type=int, nargs=3, default=(512, 1024, 1024), help="multiples of 8")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE", help="draw the ratios")
    arguments = parser.parse_args()
    try:
        jobs = [job for job in JOBS if re.search(arguments.jobs, job.name)]
    except re.error as error:
        parser.error(f"--jobs takes a regular expression, such as 'read|write': {error}")
    for name in {
        "labels" if job.volume.startswith("uint") else "volume"
        for job in jobs
        if job.volume not in ("dataset", "days", "climate", "model")
    }:
        if not os.path.exists(getattr(arguments, name)):
            parser.error(f"{getattr(arguments, name)} does not exist; pass --{name}")
    if not jobs or arguments.repeats < 1 or any(n < 8 or n % 8 for n in arguments.shape):
        parser.error(f"give a shape in multiples of 8, and jobs among: {'; '.join(job.name for job in JOBS)}")

    rows = []
    print(report.HEADING)
    with tempfile.TemporaryDirectory(dir=".", prefix="bench-") as relative:
        folder = os.path.abspath(relative)
        volumes = Volumes(folder, arguments.volume, arguments.labels, tuple(arguments.shape))
        for job in jobs:
            rows.append(speed.compare(job, volumes.path(job), volumes.path(job, True), folder, arguments.repeats))
            print(report.line(rows[-1]), flush=True)
    print(f"\n{report.start_up(rows)}")
    if arguments.plot:
        report.plot(rows, arguments.plot)
    missed = [row.job.name for row in rows if not row.is_met]
    if len(ratios := [row.verdicts[0][1] for row in rows if row.job.volume == "climate"]) == len(CODE):
        mean = geometric_mean(ratios)
        print(f"\nThe xarray rows have a geometric mean of {mean:.2f}, and a goal of {CLIMATE_GOAL}.")
        missed += ["the mean of the xarray rows"] * (mean < CLIMATE_GOAL)
    if missed:
        sys.exit(f"goals missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
