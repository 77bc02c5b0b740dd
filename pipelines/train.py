"""Trains a toy model whose rows are spread over several processes, with checkpoints that any number can resume.

    python pipelines/train.py out/run --hosts 4 --steps 50
    python pipelines/train.py out/run --hosts 3 --steps 100

Kill it at any time, and start it again. On a cluster, each host would call `train` with its own rank.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from typing import Any

import numpy as np

from arrayflow import checkpoint

SHAPE, EVERY = (1000, 256), 10


def train(url: str, rank: int, world: int, steps: int) -> None:
    rows = slice(rank * SHAPE[0] // world, (rank + 1) * SHAPE[0] // world)
    wanted = np.random.default_rng(0).normal(size=SHAPE).astype("float32")[rows]
    state: dict[str, Any] = {"weights": checkpoint.Shard(np.zeros_like(wanted), rows, SHAPE), "step": 0}
    if checkpoint.steps(url):
        state = checkpoint.restore(url, like=state)  # It reads only this host's rows.
    weights, first, pending = state["weights"].data, state["step"], None
    for step in range(first + 1, steps + 1):
        weights -= 0.05 * (weights - wanted)
        if step % EVERY == 0 or step == steps:
            # It returns once it has a copy, so the next steps may change the weights.
            pending = checkpoint.save(url, state | {"step": step}, step, keep=3, rank=rank, world=world, timeout=60)
    if pending:
        pending.result()
    print(f"rank {rank} of {world}: from step {first}, to a loss of {np.mean((weights - wanted) ** 2):.2e}\n", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    hosts = [context.Process(target=train, args=(args.url, n, args.hosts, args.steps)) for n in range(args.hosts)]
    for host in hosts:
        host.start()
    for host in hosts:
        host.join()
    print(f"{args.url} has the steps {checkpoint.steps(args.url)}")
    sys.exit(any(host.exitcode for host in hosts))


if __name__ == "__main__":
    main()
