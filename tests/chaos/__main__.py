"""Runs each of the pipelines through faults, and compares every array at the end."""

import argparse
import itertools
import json
import logging
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack

from tests.servers import BUCKET, OFFLINE, Gcs, Server, Tokens, s3

os.environ.update(OFFLINE)


def main():
    import dask
    import distributed
    from google.oauth2.credentials import Credentials

    from tests.chaos import checkpoints, trials
    from tests.chaos.pipelines import NAMES, Pipeline

    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000, help="the fewest faults in all")
    parser.add_argument("--kills", type=int, default=200, help="the fewest processes to kill -9")
    parser.add_argument("--engine-trials", type=int, default=8, help="trials on each of Dask and Beam")
    parser.add_argument("--stores", nargs="+", choices=["local", "gs", "s3"], default=["local", "gs", "s3"])
    arguments = parser.parse_args()
    if "s3" in arguments.stores and not shutil.which("minio"):
        parser.error("S3 needs MinIO on PATH; run `make minio`, or pass --stores local gs")
    counts, numbers = Counter(), itertools.count()
    logging.disable(logging.CRITICAL)  # Dask and Beam report every fault that we cause.

    with ExitStack() as stack:
        folder = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory()))
        tokens = stack.enter_context(Server(Tokens()))
        servers = {"local": None, "gs": stack.enter_context(Server(Gcs(tokens.backend)))}
        servers["gs"].options["token"] = Credentials(None, **tokens.options)
        if "s3" in arguments.stores:
            servers["s3"] = stack.enter_context(s3.minio(folder))

        def attempt(faults, name, store, *more):
            number, server = next(numbers), servers[store]
            url = f"{store}://{BUCKET}/{number}" if server else f"{folder}/{number}"
            pipeline, rng = Pipeline(name, url, server and server.options), random.Random(f"{arguments.seed} {number}")
            print(f"trial {number}: {name} on {store}, {faults.__name__}", file=sys.stderr)
            if name == "checkpoints":
                return checkpoints.with_kills(url, server, rng, counts)
            with trials.trial(pipeline, server, rng, counts):
                return faults(pipeline, server, rng, counts, *more)

        names = [NAMES[-1 - n % len(NAMES)] for n in range(arguments.engine_trials)]
        with (
            dask.config.set({"distributed.scheduler.allowed-failures": 100}),
            # Or the cluster closes a nanny whose worker is down again when the wait after its last death ends.
            dask.config.set({"distributed.deploy.lost-worker-timeout": "1d"}),
            distributed.LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50
            ) as cluster,
            distributed.Client(cluster) as client,
        ):
            for number, name in enumerate(names):
                attempt(trials.on_dask, name, "gs", client, 1 + number % 3)
                attempt(trials.with_a_crashing_block, name, ("gs", "local")[number % 2], client)
        for number, name in enumerate(names):
            attempt(trials.on_beam, name, "gs" if number < len(NAMES) else "local", 3)
        while True:
            for store, name in itertools.product(arguments.stores, (*NAMES, "checkpoints")):
                attempt(trials.with_kills, name, store)
            if counts[trials.KILL] >= arguments.kills and counts.total() - counts["trials"] >= arguments.faults:
                break
    done = counts.pop("trials")
    totals = {"trials that ended right": done, "replies that GCS cached": servers["gs"].backend.cache.cacheable}
    print(json.dumps({**totals, "faults": counts.total(), **dict(sorted(counts.items()))}, indent=2))


if __name__ == "__main__":
    main()
