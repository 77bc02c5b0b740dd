"""Runs a job file on a Dask cluster that is already there. Its workers need arrayflow, and must reach the job's URLs.

python pipelines/dask_scheduler.py configs/pyramid.yaml tcp://127.0.0.1:8786
"""

from __future__ import annotations

import argparse

import distributed

import arrayflow as af


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("scheduler", help="its address")
    parser.add_argument("--retries", type=int, default=2, help="for a task whose function fails")
    args = parser.parse_args()

    plan = af.plan.load(args.job)
    with distributed.Client(args.scheduler) as client:
        print(plan.run("dask", client=client, retries=args.retries))
        print(plan.status("dask", client=client))


if __name__ == "__main__":
    main()
