"""A bare PyTorch loop over clients: a floor under the simulators that have one."""

from typing import Any

import numpy as np
import torch

from benchmarks.peers.torch_models import (
    DEVICE,
    Weights,
    batches_of,
    descend,
    finished,
    loss,
)
from benchmarks.workloads import Round, Workload


def fed_avg(workload: Workload) -> Round:
    clients, sizes = batches_of(workload), workload.sizes().tolist()

    def step(weights: Any, ids: np.ndarray) -> Weights:
        weights = [torch.as_tensor(w, device=DEVICE) for w in weights]
        total = [torch.zeros_like(w) for w in weights]
        for i in ids:
            local = [w.clone().requires_grad_() for w in weights]
            for x, y in clients[i]:
                descend(local, loss(workload, local, x, y), workload.learning_rate)
            with torch.no_grad():
                torch._foreach_add_(total, local, alpha=sizes[i])
        n = sum(sizes[i] for i in ids)
        return finished([t / n for t in total])

    return step
