"""pfl-research's `FederatedAveraging`, on PyTorch."""

from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel

from benchmarks.peers.torch_models import Weights, finished, loss, tensor
from benchmarks.workloads import Round, Workload


class Net(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        self.weights = torch.nn.ParameterList(map(tensor, workload.weights()))

    def loss(self, x: torch.Tensor, y: torch.Tensor, eval: bool = False) -> Any:
        return loss(self.workload, list(self.weights), x, y.long())

    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Any]:
        return {}


class SecondIteration(FederatedAveraging):
    """Starts at iteration 1, because pfl also evaluates in iteration 0."""

    def get_next_central_contexts(
        self, model: Any, iteration: int, *args: Any, **kwargs: Any
    ) -> Any:
        return super().get_next_central_contexts(model, iteration + 1, *args, **kwargs)


def fed_avg(workload: Workload) -> Round:
    clients = [(tensor(x), tensor(y)) for x, y in workload.each_client()]
    net = Net(workload)
    model = PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1.0))
    training = NNTrainHyperParams(
        local_num_epochs=1,
        local_learning_rate=workload.learning_rate,
        local_batch_size=workload.batch,
    )

    def step(_: Any, ids: np.ndarray) -> Weights:
        data = FederatedDataset(lambda i: Dataset(clients[i]), iter(ids).__next__)
        SecondIteration().run(
            NNAlgorithmParams(2, 2, workload.cohort, 0),
            SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
            model,
            training,
            NNEvalHyperParams(local_batch_size=None),
        )
        return finished([w.detach() for w in net.weights])

    return step
