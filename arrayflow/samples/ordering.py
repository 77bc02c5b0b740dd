"""The order of a stream, as **windows** of rows that are fetched together.

A shuffle first permutes **pieces**, which are consecutive rows that one request can fetch. It then mixes all the rows
within each window.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arrayflow.samples.tracks import Rows


@dataclass(frozen=True, slots=True)
class Ordering:
    count: int
    piece: int
    window: int
    seed: int | None  # None for no shuffle

    def share(self, rank: int, world: int) -> range:
        return range(rank * self.count // world, (rank + 1) * self.count // world)

    def windows(self, share: range, unit: int, worker: int, workers: int, start: int) -> Iterator[Rows]:
        """The positions, in the table or its selection, of the rows in each of one worker's windows.

        A data loader takes `unit` rows from each worker in turn, and has already taken `start` rows that way.
        """
        if self.seed is None:
            yield from self._in_turns(share[start:], unit, worker, workers)
            return
        # A resumed loader starts with its first worker, so that one takes over from the worker whose turn it was.
        taken, units = start // unit, -(-len(share) // unit)
        role = (worker + taken) % workers
        first, own = role * (units // workers) + min(role, units % workers), len(range(role, units, workers))
        skip = len(range(role, taken, workers)) * unit + start % unit
        mine, pieces = share[first * unit : (first + own) * unit], self._permutation(-(-self.count // self.piece))
        # Make the windows equally long, so that the last one is mixed as well as the others.
        size = max(-(-len(mine) // max(-(-len(mine) // self.window), 1)), 1)
        short = int(pieces.argmax()) if len(pieces) else 0  # the place of the table's last piece
        for at in range(skip // size * size, len(mine), size):
            span = mine[at : at + size]
            places = np.arange(span.start, span.stop)
            places += (places >= short * self.piece + (self.count - 1) % self.piece + 1) * (-self.count % self.piece)
            rows = pieces[places // self.piece] * self.piece + places % self.piece
            yield rows[self._permutation(len(rows), span.start + 1)][max(skip - at, 0) :]

    def _in_turns(self, share: range, unit: int, worker: int, workers: int) -> Iterator[Rows]:
        for at in range(0, len(share), self.window):
            places = np.arange(at, min(at + self.window, len(share)))
            yield share.start + places[places // unit % workers == worker]

    def _permutation(self, count: int, salt: int = 0) -> Rows:
        """A random permutation, made from the generator's raw bits because NumPy promises not to change those."""
        return np.argsort(np.random.PCG64([salt, self.seed or 0]).random_raw(count), kind="stable")
