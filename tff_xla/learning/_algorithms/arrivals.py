"""Simulates when asynchronous clients finish. It does not depend on the weights."""

import heapq
from typing import NamedTuple

import numpy as np


class Buffer(NamedTuple):
    """The updates that the server takes in one round."""

    positions: np.ndarray  # Of the clients, sorted.
    staleness: np.ndarray  # How many rounds have run since each one started.
    time: float


class Arrivals:
    """Keeps some clients busy: when one finishes, an idle one starts at once."""

    def __init__(
        self, durations: np.ndarray, size: int, concurrency: int, seed: int
    ) -> None:
        self._durations, self._size, self._seed = durations, size, seed
        self._concurrency, self._time = concurrency, 0.0
        self._buffers: list[Buffer] = []
        self._running: list[tuple[float, int, int]] = []  # The end, client and round.
        self._arrived: list[tuple[int, int]] = []
        # A client whose update waits in the buffer does not start again yet.
        self._busy: set[int] = set()
        self._rng = np.random.default_rng([seed, 1])

    def buffer(self, round: int) -> Buffer:
        """Returns the buffer of a round, from 0 on."""
        while len(self._buffers) <= round:
            self._start()
            self._time = self._running[0][0]
            while self._running and self._running[0][0] == self._time:
                self._arrive(*heapq.heappop(self._running)[1:])
        return self._buffers[round]

    def _start(self) -> None:
        busy, total = self._busy, len(self._durations)
        wanted = min(self._concurrency - len(self._running), total - len(busy))
        while wanted:
            for client in self._drawn(total, wanted):
                if client not in busy:
                    busy.add(client)
                    end = self._time + self._durations[client]
                    heapq.heappush(self._running, (end, client, len(self._buffers)))
                    wanted -= 1

    def _drawn(self, total: int, count: int) -> list[int]:
        if count == 1:  # The usual case. It is the same draw, but far quicker.
            return [int(self._rng.integers(total))]
        return self._rng.choice(total, count, replace=False).tolist()

    def _arrive(self, client: int, started: int) -> None:
        self._arrived.append((client, started))
        if len(self._arrived) == self._size:
            positions, rounds = np.array(sorted(self._arrived)).T
            staleness = (len(self._buffers) - rounds).astype(np.int32)
            self._buffers.append(Buffer(positions, staleness, float(self._time)))
            self._busy.difference_update(positions.tolist())
            self._arrived = []
            # As `train` draws a cohort, so that clients in step have FedAvg's.
            self._rng = np.random.default_rng([self._seed, len(self._buffers) + 1])
