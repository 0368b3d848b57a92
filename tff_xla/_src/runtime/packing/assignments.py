"""Decides which device runs which client."""

import dataclasses
import heapq

import numpy as np

_WEIGHED = 64  # Clients for each device that are placed one by one.


@dataclasses.dataclass(frozen=True)
class Assignment:
    """For each device, the indices of its clients, in the order it runs them."""

    per_device: list[np.ndarray]

    def by_slot(self, slots: int, values: np.ndarray | None = None) -> np.ndarray:
        """Lays out a number for each client, by default its index, over the slots."""
        table = np.zeros((len(self.per_device), slots), np.int32)
        for row, own in zip(table, self.per_device, strict=True):
            row[: len(own)] = own if values is None else values[own]
        return table.ravel()

    def places(self, slots: int) -> np.ndarray:
        """Returns the slot of each client."""
        places = np.empty(sum(map(len, self.per_device)), np.int32)
        for device, own in enumerate(self.per_device):
            places[own] = device * slots + np.arange(len(own))
        return places


def by_work(work: np.ndarray, devices: int) -> Assignment:
    """Gives each client, the longest first, to the device that has least to do."""
    longest = work.max(initial=0)  # NumPy sorts small integers by radix, far faster.
    shortfall = (longest - work).astype(np.min_scalar_type(longest))
    order = np.argsort(shortfall, kind="stable")
    if devices == 1:
        return Assignment([order])
    loads = [(0, device) for device in range(devices)]
    owners = []
    for amount in work[order[: _WEIGHED * devices]].tolist():
        load, device = loads[0]
        heapq.heapreplace(loads, (load + amount, device))
        owners.append(device)
    # The rest differ little, and are dealt out back and forth.
    turns = np.r_[:devices, devices - 1 : -1 : -1]
    owner = np.r_[owners, np.resize(turns, len(order) - len(owners))].astype(int)
    return Assignment([order[owner == device] for device in range(devices)])


def in_order(work: np.ndarray, devices: int) -> Assignment:
    """Cuts the clients into runs of similar work."""
    middles = np.cumsum(work) - work / 2
    owner = middles * devices // work.sum()
    return Assignment([np.flatnonzero(owner == device) for device in range(devices)])
