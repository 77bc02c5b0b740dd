"""Measures how plans, memory and time scale. Each part prints a Markdown table, and says whether its goals hold."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile

PARTS = ("plans", "files", "memory", "xarray", "sparse", "empty", "slices", "cores", "first_run", "chains", "buckets")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if not set(parts) <= set(PARTS):
        parser.error(f"choose parts from {', '.join(PARTS)}")
    missed = []
    for part in parts:
        with tempfile.TemporaryDirectory(dir=".", prefix="bench-") as folder:
            print(f"\n{part}\n")
            if not importlib.import_module(f"benchmarks.scaling.{part}").measure(os.path.abspath(folder)):
                missed.append(part)
    sys.exit(f"goals missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
