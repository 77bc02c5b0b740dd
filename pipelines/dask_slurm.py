"""Runs a job file on workers that SLURM starts. It needs dask-jobqueue, and a file system that the nodes share.

    python pipelines/dask_slurm.py configs/pyramid.yaml --interface ib0 --queue normal --jobs 10

Work begins with the first job that gets a node. A job that ends for any reason is replaced, and only its unfinished
tasks run again. Dask has no authentication here, so name an interface that only the cluster can reach.
"""

from __future__ import annotations

import argparse
import getpass
import subprocess
import sys
import threading

import distributed
from dask_jobqueue import SLURMCluster

import arrayflow as af


def replace_ended_jobs(cluster: SLURMCluster, count: int, seconds: float, done: threading.Event) -> None:
    """Keep `count` jobs in SLURM's queue until `done` is set.

    Dask's `adapt` cannot do this, since it never notices the end of a job that has several worker processes.
    """
    squeue = ["squeue", "--all", "--noheader", "--format=%A", f"--user={getpass.getuser()}"]
    while not done.wait(seconds):
        jobs = dict(cluster.workers)  # Taken first, so that a job submitted after the listing does not seem ended.
        listing = subprocess.run(squeue, stdout=subprocess.PIPE, text=True)
        if listing.returncode:  # A busy controller may time out, which says nothing about the jobs.
            continue
        ended = [name for name, job in jobs.items() if job.job_id not in listing.stdout.split()]
        for name in ended:
            print(f"SLURM job {jobs[name].job_id} has ended, so another is submitted", file=sys.stderr)
        if ended:
            cluster.sync(cluster.scale_down, ended)
            cluster.scale(jobs=count)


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
    parser.add_argument("--poll", type=float, default=30, help="the seconds between looks at SLURM's queue")
    args = parser.parse_args()
    if args.minutes < 10:
        parser.error("--minutes must be 10 or more, since workers leave up to 9 minutes before the limit")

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
        # Dask only logs a refused submission, and the run would then wait for workers forever.
        if subprocess.run(["sbatch", "--test-only"], input=cluster.job_script(), text=True).returncode:
            sys.exit("SLURM refuses the workers' job; check --queue, --account, --cores, --memory and --minutes")
        cluster.scale(jobs=args.jobs)
        done = threading.Event()
        replacer = threading.Thread(target=replace_ended_jobs, args=(cluster, args.jobs, args.poll, done))
        replacer.start()
        try:
            print(plan.run("dask", client=client))
        finally:
            done.set()
            replacer.join()


if __name__ == "__main__":
    main()
