"""PyTorch at its best on a CPU: a single-threaded process for each core."""

import contextlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from benchmarks.peers.torch_clients import Trainer
from benchmarks.peers.torch_models import Weights, batches_of
from benchmarks.workloads import Outcome, Round, Workload


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Only Linux has it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _work(
    trainer: Trainer, clients: list, server: Weights, total: Weights, pipe: Connection
) -> None:
    """For each list of ids, sums the clients' weights and losses, by examples."""
    trains = trainer.optimizer is not None
    with contextlib.suppress(EOFError):
        while True:
            ids, losses = pipe.recv(), 0.0
            torch._foreach_zero_(total)
            for batches in (clients[i] for i in ids):
                if trains:
                    torch._foreach_copy_(trainer.arrays, server)
                step = trainer.start()
                losses += sum(step(x, y).item() * len(y) for x, y in batches)
                if trains:
                    size = sum(len(y) for _, y in batches)
                    torch._foreach_add_(total, trainer.arrays, alpha=size)
            pipe.send(losses)


def _shares(ids: np.ndarray, sizes: np.ndarray, count: int) -> list[list[int]]:
    """Gives each client, from the largest down, to the process that has least to do."""
    shares, loads = [[] for _ in range(count)], [0] * count
    for i in ids[np.argsort(-sizes[ids])].tolist():
        least = loads.index(min(loads))
        shares[least].append(i)
        loads[least] += int(sizes[i])
    return shares


def fed_avg(workload: Workload, *, compiled: bool = False) -> Round:
    torch.set_num_threads(1)  # Before any pool starts, which would not survive a fork.
    trainer, clients = Trainer(workload, compiled=compiled), batches_of(workload)
    sizes = workload.sizes()
    server, *totals = (
        [w.clone().share_memory_() for w in trainer.arrays] for _ in range(1 + _cores())
    )
    if compiled:  # Once for all workers, and never within a timed round.
        trainer.start()(*clients[sizes.argmax()][0])
        torch.compiler.set_stance("eager_on_recompile")
    context, pipes = multiprocessing.get_context("fork"), []
    for total in totals:
        near, far = context.Pipe()
        with far:  # Only the worker keeps this end, so that its death shows here.
            arguments = trainer, clients, server, total, far
            context.Process(target=_work, args=arguments, daemon=True).start()
        pipes.append(near)

    def step(_: Any, ids: np.ndarray) -> Outcome:
        for pipe, share in zip(pipes, _shares(ids, sizes, len(pipes)), strict=True):
            pipe.send(share)
        losses, examples = sum(pipe.recv() for pipe in pipes), int(sizes[ids].sum())
        if trainer.optimizer is not None:
            for weight, first, *others in zip(server, *totals, strict=True):
                for other in others:
                    first += other
                torch.div(first, examples, out=weight)
        return Outcome(server[: len(trainer.weights)], losses / examples)

    return step
