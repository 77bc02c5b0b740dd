"""Runs a job file on worker processes of this machine.

python pipelines/dask_local.py configs/pyramid.yaml --workers 4
"""

from __future__ import annotations

import argparse

import distributed

import arrayflow as af


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    args = parser.parse_args()

    plan = af.plan.load(args.job)
    cluster = distributed.LocalCluster(
        n_workers=args.workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster) as client:
        print(f"dashboard (it needs bokeh): {client.dashboard_link}")
        print(plan.run("dask", client=client))


if __name__ == "__main__":  # Each worker process imports this file.
    main()
