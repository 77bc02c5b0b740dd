"""Runs a job file on workers that SLURM starts. It needs dask-jobqueue, and a file system that the nodes share.

    python pipelines/dask_slurm.py configs/pyramid.yaml --interface ib0 --queue normal --jobs 10

Work begins with the first job that gets a node. A job that reaches its time limit is replaced, and only its unfinished
tasks run again. Dask has no authentication here, so name an interface that only the cluster can reach.
"""

from __future__ import annotations

import argparse

import distributed
from dask_jobqueue import SLURMCluster

import arrayflow as af


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--interface", required=True, help="the network of the nodes, such as ib0")
    parser.add_argument("--queue")
    parser.add_argument("--account")
    parser.add_argument("--jobs", type=int, default=4, help="how many SLURM jobs to keep running")
    parser.add_argument("--cores", type=int, default=16, help="of each job")
    parser.add_argument("--memory", default="32GiB", help="of each job: more than its cores times a task's budget")
    parser.add_argument("--minutes", type=int, default=60, help="the time limit of each job, from 10")
    args = parser.parse_args()

    plan = af.plan.load(args.job)
    cluster = SLURMCluster(
        queue=args.queue,
        account=args.account,
        cores=args.cores,
        processes=args.cores,
        memory=args.memory,
        walltime=str(args.minutes),
        interface=args.interface,
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
        # Workers leave in good order before SLURM kills them, and not all at once.
        worker_extra_args=["--lifetime", f"{args.minutes - 5}m", "--lifetime-stagger", "4m", "--no-dashboard"],
    )
    with cluster, distributed.Client(cluster) as client:
        cluster.adapt(minimum_jobs=args.jobs, maximum_jobs=args.jobs)
        print(plan.run("dask", client=client))


if __name__ == "__main__":
    main()
