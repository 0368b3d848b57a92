"""Values of pandas, PyTorch, TensorFlow and SciPy as arguments."""

import collections
import dataclasses
import types

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from federated_language.common_libs import structure

import tff_xla
from tests import programs
from tests.programs import ROWS, at_clients

pytestmark = pytest.mark.usefixtures("compiled")

X, Y = np.array([[1.0, 2], [3, 4], [5, 6]]), np.array([2**40 + 1, 8, 9])
MATRIX, LABELS = fl.TensorType(np.float32, [None, 2]), fl.TensorType(np.int64, [None])
BATCH = collections.OrderedDict(x=MATRIX, y=LABELS)
BATCHES = [{"x": X[:2], "y": Y[:2]}, {"x": X[2:], "y": Y[2:]}]


def assert_reads(make, type_spec, want):
    """Passes a value at the server, in a list of clients and in a population."""
    type_spec = fl.to_type(type_spec)
    once = fl.federated_computation(lambda x: x, type_spec)
    each = fl.federated_computation(lambda x: x, at_clients(type_spec))
    for got in once(make()), each([make()])[0], each(tff_xla.Population([make()]))[0]:
        np.testing.assert_equal(plain(got), plain(want))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return np.asarray(value).tolist()


def test_pandas():
    frame = pd.DataFrame({"y": Y, "x": X[:, 0]}, index=[7, 5, 6])
    row = collections.OrderedDict(x=np.float32, y=np.int64)
    rows = [{"x": x, "y": y} for x, y in zip(X[:, 0], Y, strict=True)]
    columns = collections.OrderedDict(x=ROWS, y=LABELS)
    assert_reads(lambda: pd.DataFrame(X), MATRIX, X)
    assert_reads(lambda: pd.DataFrame(X), fl.SequenceType(ROWS), X)
    assert_reads(lambda: pd.Series(list(X)), MATRIX, X)
    assert_reads(lambda: frame.y.astype("Int64"), LABELS, Y)
    assert_reads(lambda: frame.y.astype("category"), fl.SequenceType(np.int64), Y)
    assert_reads(lambda: frame, columns, {"x": X[:, 0], "y": Y})
    assert_reads(lambda: frame.loc[5], row, rows[1])
    assert_reads(lambda: frame[:0], fl.SequenceType(row), [])
    assert_reads(lambda: pd.Series(["é"]), fl.TensorType(np.str_, [1]), ["é".encode()])
    for make in (
        lambda: frame,
        lambda: frame.to_records(index=False),
        lambda: frame.itertuples(index=False),
    ):
        assert_reads(make, fl.SequenceType(row), rows)
        each = fl.federated_computation(lambda x: x, at_clients(row))
        assert plain(list(each(make()))) == plain(rows)


@pytest.mark.parametrize(
    ("value", "type_spec", "message"),
    [
        (pd.Series([1, None], dtype="Int64"), LABELS, r"expected int64\[\?\]"),
        (pd.DataFrame({"x": [1], "z": [2]}), fl.SequenceType(BATCH), "'x', 'z'"),
        (pd.DataFrame({"x": [1], "z": ["a"]}), MATRIX, "DataFrame"),
    ],
)
def test_frames_that_do_not_fit(value, type_spec, message):
    with pytest.raises(TypeError, match=message):
        fl.federated_computation(lambda x: x, type_spec)(value)


@dataclasses.dataclass(frozen=True)
class Swapped:
    y: object
    x: object


def test_other_containers():
    for kind in (Swapped, types.SimpleNamespace, structure.Struct.named):
        assert_reads(lambda kind=kind: kind(y=Y, x=X), BATCH, {"x": X, "y": Y})
    assert_reads(lambda: scipy.sparse.csr_matrix(X), MATRIX, X)
    assert_reads(lambda: np.broadcast_to(X[0], (3, 2)), MATRIX, [X[0]] * 3)


def test_a_data_set_that_only_has_a_length_and_items():
    class Wrapping:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return BATCHES[index % 2]

    assert_reads(Wrapping, fl.SequenceType(BATCH), BATCHES)


def test_tensorflow():
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices({"y": Y, "x": X}).batch(2)
    for make in (tf.constant, tf.Variable, lambda x: tf.cast(x, tf.bfloat16)):
        assert_reads(lambda make=make: make(X), MATRIX, X)
        assert_reads(lambda make=make: make(X), fl.SequenceType(ROWS), X)
    assert_reads(lambda: dataset, fl.SequenceType(BATCH), BATCHES)
    assert_reads(lambda: tf.constant(["a"]), fl.TensorType(np.str_, [1]), [b"a"])
    ragged = [[1, 2], [3]]
    assert_reads(lambda: tf.ragged.constant(ragged), fl.SequenceType(ROWS), ragged)
    sparse = {"indices": [[1]], "values": [5], "dense_shape": [2]}
    type_spec = {"indices": fl.TensorType(np.int64, [None, 1]), "values": ROWS}
    assert_reads(
        lambda: tf.SparseTensor(**sparse), type_spec | {"dense_shape": LABELS}, sparse
    )
    assert str(tff_xla.type_of(dataset.element_spec)) == "<x=float64[?,2],y=int64[?]>"
    assert tff_xla.computation(lambda x: x.sum())(tf.Variable([1, 2])) == 3
    with pytest.raises(ValueError, match="for ever"):
        tff_xla.Population([dataset.repeat()])


def test_pytorch():
    torch = pytest.importorskip("torch")
    tracked = torch.tensor(X, requires_grad=True) * 1
    for tensor in (tracked, tracked.bfloat16(), tracked.to_sparse(), list(tracked)):
        assert_reads(lambda tensor=tensor: tensor, MATRIX, X)
        assert_reads(lambda tensor=tensor: tensor, fl.SequenceType(ROWS), X)
    assert_reads(lambda: Swapped(torch.tensor(Y), tracked), BATCH, {"x": X, "y": Y})
    examples = torch.utils.data.TensorDataset(tracked, torch.tensor(Y))
    want = list(zip(X, Y, strict=True))
    assert_reads(lambda: examples, fl.SequenceType((ROWS, np.int64)), want)
    loader = torch.utils.data.DataLoader(examples, batch_size=2)
    want = [list(batch.values()) for batch in BATCHES]
    assert_reads(lambda: loader, fl.SequenceType((MATRIX, LABELS)), want)
    assert tff_xla.computation(lambda x: x)(tracked.bfloat16()).dtype == jnp.bfloat16
    state = torch.nn.Linear(2, 3).state_dict()
    assert str(tff_xla.type_of(state)) == "<weight=float32[3,2],bias=float32[3]>"
    shared = torch.ones(2**16)
    got = programs.on_each(lambda x: x, ROWS)(tff_xla.Population([shared]))
    shared[:] = 7
    assert got[0].max() == 1
