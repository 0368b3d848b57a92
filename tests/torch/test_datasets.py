"""PyTorch's data sets and tensors, as a population."""

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
    random_split,
)

import tff_xla
from tff_xla import data, learning

X, Y = torch.arange(120.0).reshape(40, 3), torch.arange(40) % 4
PAIRS = TensorDataset(X, Y)
ROWS = [[5, 3, 39], [7], []]


class Transformed(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index], int(Y[index]))


def stacked(clients, client):
    return jax.tree.map(lambda *x: np.stack(x).tolist(), *clients.client(client))


@pytest.mark.parametrize(
    "partition",
    [
        ROWS,
        dict(enumerate(map(torch.tensor, ROWS[:2]))) | {2: []},
        [np.array(x, int) for x in ROWS],
        (Subset(PAIRS, x) for x in ROWS),
        [Subset(Subset(PAIRS, range(39, -1, -1)), [39 - i for i in x]) for x in ROWS],
    ],
)
def test_each_form_of_partition_names_the_same_rows(partition):
    clients = learning.population(PAIRS, partition)
    assert clients.ids == (0, 1, 2) and clients.client(2) == []
    for client, rows in enumerate(ROWS[:2]):
        assert stacked(clients, client) == (X[rows].tolist(), Y[rows].tolist())


@pytest.mark.parametrize(
    "dataset, parts",
    [
        (PAIRS, tuple),
        (Transformed(lambda x, y: [x, y]), tuple),
        (StackDataset(x=X, y=Y), lambda b: (b["x"], b["y"])),
        (Transformed(lambda x, y: {"x": x.tolist(), "y": y}), lambda b: b.values()),
        (Transformed(lambda x, y: (Image.fromarray(x.numpy()[None]), y)), tuple),
        ((X.bfloat16().requires_grad_(), Y), tuple),
        ((list(X.clone().requires_grad_()), list(Y)), tuple),
    ],
)
def test_each_form_of_example_reaches_the_loss(dataset, parts):
    def loss(w, batch):
        x, y = parts(batch)
        return w * x.astype(float).reshape(-1, 3).sum(1) * y

    clients = learning.population(dataset, Y)
    evaluation = learning.Evaluation(learning.Model(loss, 1.0, clients))
    want = [float(X[y::4].sum(1).mean() * y) for y in range(4)]
    assert evaluation.per_client(1.0, clients)["loss"].tolist() == pytest.approx(want)


def test_random_split_and_the_data_set_as_a_sample():
    train, _ = random_split(PAIRS, [30, 10])
    subsets = random_split(train, [0.5, 0.5])
    for whole in PAIRS, train:
        x, y = default_collate(list(subsets[1]))
        assert stacked(learning.population(whole, subsets), 1) == (
            x.tolist(),
            y.tolist(),
        )
    model = learning.Model(lambda w, b: w * b[1], 1.0, train)
    assert learning.Evaluation(model)(1.0, learning.population(PAIRS, Y))["loss"] == 1.5


def test_a_random_transform_is_drawn_anew_even_where_the_first_examples_lack_it():
    noisy = Transformed(lambda x, y: (x + torch.rand(3), y))
    both = ConcatDataset([PAIRS, noisy])
    for clients in learning.population(both, [range(80)]), tff_xla.Population([both]):
        assert stacked(clients, 0) != stacked(clients, 0)
    assert not learning.population(PAIRS, ROWS)._store.sources


def test_tensors_stand_for_arrays():
    tracked = X.clone().requires_grad_()
    rows = {"ann": torch.tensor([2])}
    for make in learning.population, tff_xla.Population.from_columns:
        assert make(tracked, rows).client("ann").tolist() == [[6, 7, 8]]
    assert data.pad([tracked[0], tracked[1, :1]]).values.tolist()[1] == [3, 0, 0]
    for split in (
        learning.split_shards,
        lambda *x: learning.split_dirichlet(*x, alpha=1),
    ):
        jax.tree.map(np.testing.assert_array_equal, split(Y, 2), split(Y.numpy(), 2))


def test_what_cannot_be_divided_is_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(X)

    for stream in Stream(), DataLoader(PAIRS, shuffle=True):
        with pytest.raises(TypeError, match="is not read by index"):
            learning.population(stream, ROWS)
    with pytest.raises(ValueError, match="0 is a `Subset` of another data set"):
        learning.population(PAIRS, [Subset(TensorDataset(X), [0])])
    with pytest.raises(ValueError, match="not positions among 40"):
        learning.population(PAIRS, [[40]])
