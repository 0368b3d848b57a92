"""Deals the clients out to the devices."""

import dataclasses
import heapq

import numpy as np


@dataclasses.dataclass(frozen=True)
class Deal:
    """For each device, the indices of its clients, in the order it runs them."""

    hands: list[np.ndarray]

    def by_slot(self, slots: int, values: np.ndarray | None = None) -> np.ndarray:
        """Lays out a number for each client, by default its index, over the slots."""
        table = np.zeros((len(self.hands), slots), np.int32)
        for row, hand in zip(table, self.hands, strict=True):
            row[: len(hand)] = hand if values is None else values[hand]
        return table.ravel()

    def places(self, slots: int) -> np.ndarray:
        """Returns the slot of each client."""
        places = np.empty(sum(map(len, self.hands)), np.int32)
        for device, hand in enumerate(self.hands):
            places[hand] = device * slots + np.arange(len(hand))
        return places


def by_work(work: np.ndarray, devices: int) -> Deal:
    """Gives each client, the longest first, to the device that has least to do."""
    longest = work.max(initial=0)  # NumPy sorts small integers by radix, far faster.
    shortfall = (longest - work).astype(np.min_scalar_type(longest))
    order = np.argsort(shortfall, kind="stable")
    if devices == 1:
        return Deal([order])
    loads = [(0, device) for device in range(devices)]
    owners = []
    for amount in work[order].tolist():
        load, device = loads[0]
        heapq.heapreplace(loads, (load + amount, device))
        owners.append(device)
    owner = np.array(owners)
    return Deal([order[owner == device] for device in range(devices)])


def in_order(work: np.ndarray, devices: int) -> Deal:
    """Cuts the clients into runs of similar work."""
    middles = np.cumsum(work) - work / 2
    owner = middles * devices // work.sum()
    return Deal([np.flatnonzero(owner == device) for device in range(devices)])
