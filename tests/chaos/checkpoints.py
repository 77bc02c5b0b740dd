"""Hosts that save and prune are killed. Whatever is listed must then be whole, and of one attempt."""

import signal
from dataclasses import dataclass

import numpy as np

import arrayflow as af
from arrayflow import checkpoint
from tests.chaos import trials, victim

WORLD, KEEP, ROWS = 2, 2, 6
CALLS = 90  # about, that a save takes on all hosts


@dataclass(frozen=True)
class Saving:
    """Stands for a pipeline and its plan in `victim.run`."""

    folder: str
    options: dict | None
    step: int
    attempt: int
    rank: int

    def plan(self):
        return self

    def run(self):
        rows = slice(self.rank * ROWS // WORLD, (self.rank + 1) * ROWS // WORLD)
        values = np.full((ROWS, 2), 1000 * self.step + self.attempt)
        tree = {
            "cut": checkpoint.Shard(values[rows], rows, values.shape),
            "whole": values,
            f"own {self.rank}": values[0],
        }
        own = {"rank": self.rank, "world": WORLD, "keep": KEEP, "timeout": 120, "storage_options": self.options}
        checkpoint.save(self.folder, tree, self.step, **own).result()


def with_kills(folder, server, rng, counts):
    options, attempts = server and server.options, {}
    with trials.failing_requests(server, rng, counts):
        step = 1
        for attempt in range(8):
            is_last = attempt == 7
            _run([Saving(folder, options, step, attempt, rank) for rank in range(WORLD)], server, rng, counts, is_last)
            steps = checkpoint.steps(folder, storage_options=options)
            if step in steps:
                attempts[step], step = attempt, step + 1
            assert steps[-KEEP:] == list(attempts)[-KEEP:]
            for each in steps:
                tree = checkpoint.restore(folder, each, storage_options=options)
                assert (len(tree), set(np.concatenate(list(tree.values()), None))) == (
                    4,
                    {1000 * each + attempts[each]},
                )
    assert attempts[step - 1] == 7
    assert (
        af.stores.open_store(folder, options=options).names("data")
        == list(map(str, steps))
        == list(map(str, attempts))[-KEEP:]
    )
    counts["trials"] += 1


def _run(hosts, server, rng, counts, is_last):
    """As under a launcher, the death of one host ends the others."""
    point, doomed = None if is_last else rng.randint(1, 2 * CALLS), rng.choice([0, 0, *range(WORLD)])
    errors = trials.forks.RawArray("i", len(victim.DISK_ERRORS))
    runs = [
        trials.forks.Process(target=victim.run, args=(host, 0, point if host.rank == doomed else None, 0, errors))
        for host in hosts
    ]
    for run in rng.sample(runs, WORLD):
        run.start()
    with trials.at_requests(server, {point: trials.killing(runs[doomed].kill, rng)}):
        runs[doomed].join()
        for run in runs:
            if runs[doomed].exitcode and run.is_alive():
                run.kill()
            run.join()
    assert {run.exitcode for run in runs} <= {0, -signal.SIGKILL}, "a save failed for a cause that was not injected"
    counts[trials.KILL] += sum(run.exitcode == -signal.SIGKILL for run in runs)
