"""PyTorch under `torch.func.vmap`: all of the unfinished clients at once."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers.torch_models import DEVICE, Weights, finished, logits, tensor
from benchmarks.workloads import Round, Workload


def fed_avg(workload: Workload) -> Round:
    clients, sizes = workload.padded_clients(), workload.sizes()
    data = [tensor(np.concatenate(part)) for part in zip(*clients, strict=True)]
    steps = np.array([len(client[0]) for client in clients])
    starts = np.cumsum(steps) - steps
    # cuDNN's search pays only if the shapes stay the same.
    torch.backends.cudnn.benchmark = bool(steps.min() == steps.max())

    @torch.func.vmap
    def losses(
        weights: Weights, x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        scores = logits(workload, weights, x, fused=False).flatten(0, -2)
        each = F.cross_entropy(scores, y.flatten(), reduction="none")
        return (each.reshape(len(y), -1).mean(1) * mask).sum() / mask.sum()

    def step(weights: Any, ids: np.ndarray) -> Weights:
        ids = ids[np.argsort(-steps[ids])]
        first = tensor(starts[ids])
        shares = tensor((sizes[ids] / sizes[ids].sum()).astype(np.float32))
        weights = [torch.as_tensor(w, device=DEVICE) for w in weights]
        local = [w.expand(len(ids), *w.shape).clone() for w in weights]
        for i in range(steps[ids[0]]):
            busy = int((steps[ids] > i).sum())
            rows = first[:busy] + i
            own = [w[:busy].requires_grad_() for w in local]
            total = losses(own, *(part[rows] for part in data)).sum()
            grads = torch.autograd.grad(total, own)
            with torch.no_grad():
                torch._foreach_add_(own, grads, alpha=-workload.learning_rate)
        # The mean is of the changes, since TF32 would round the weights themselves.
        pairs = zip(local, weights, strict=True)
        return finished([w + torch.tensordot(shares, new - w, 1) for new, w in pairs])

    return step
