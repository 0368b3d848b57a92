"""A model refuses clients in which a number stands for something else."""

import json

import numpy as np
import optax
import pandas as pd
import pytest

import tff_xla
from tff_xla import data, learning


def pets(names, **options):
    table = pd.DataFrame({"user": "ann", "x": 1.0, "pet": names})
    return data.from_table(table, client="user", label="pet", **options)


def loss_on(model, clients):
    return float(learning.Evaluation(model)(model.params, clients)["loss"])


def test_a_test_table_that_lacks_a_class_keeps_the_codes():
    train = pets(["cat", "dog", "fish"])
    model = learning.Model(lambda w, b: (w - b[1]) ** 2, 2.0, train)
    with pytest.raises(ValueError, match=r"'pet', the code 0 stands for 'fish'.*'cat'"):
        loss_on(model, pets(["fish"]))
    assert loss_on(model, pets(["fish"], classes=data.classes(train))) == 0
    assert loss_on(model, pets(["cat", "dog"])) == 2.5


def test_a_model_of_a_plain_batch_has_the_codes_that_it_trained_on():
    model = learning.Model(lambda w, b: (w - b[1]) ** 2, 2.0, (np.ones((1, 1)), [0]))
    process = learning.fed_sgd(model, optax.sgd(0.1), batch_size=2)
    train, _ = data.train_test_split(pets(["cat", "dog", "fish"]))
    process.next(process.initialize(), train[["ann"]])
    with pytest.raises(ValueError, match="stands for 'dog'"):
        loss_on(model, pets(["dog", "fish"])[:])


TABLE = pd.DataFrame({"a": [1.0], "b": 2.0, "y": 0.0})


@pytest.mark.parametrize(
    "read",
    [
        lambda x: data.from_table(x, client={0: [0]}, label="y"),
        lambda x: tff_xla.Population([(x.drop(columns="y"), x.y)]),
    ],
)
def test_other_features_or_another_order_are_refused(read):
    model = learning.Model(lambda w, b: b[0] @ w, np.array([1.0, 0]), read(TABLE))
    with pytest.raises(ValueError, match=r"Feature 0 is the column 'b' .*, but 'a'"):
        loss_on(model, read(TABLE[["y", "b", "a"]]))
    # `get_dummies` of a test table can give as many columns, but for other values.
    with pytest.raises(ValueError, match=r"Feature 1 is the column 'c' .*, but 'b'"):
        loss_on(model, read(TABLE.rename(columns={"b": "c"})))
    assert loss_on(model, read(TABLE.rename(columns={"a": "p", "b": "q"}))) == 1


def test_frames_that_are_read_by_name_may_have_any_order():
    model = learning.Model(lambda w, b: w * b["b"], 1.0, dict(TABLE.items()))
    for table in TABLE, TABLE[["y", "b", "a"]]:
        assert loss_on(model, tff_xla.Population([table])) == 2


def test_ratings_that_are_whole_only_in_the_training_file(tmp_path):
    def ratings(y):
        content = {"user_data": {"ann": {"x": [[1.0], [2.0]], "y": y}}}
        (path := tmp_path / "ratings.json").write_text(json.dumps(content))
        return data.from_leaf(path)

    train, test = ratings([4.0, 3.0]), ratings([4.5, 3.0])
    model = learning.Model(lambda w, b: (b[0] @ w - b[1]) ** 2, np.zeros(1), train)
    evaluation = learning.Evaluation(model)
    assert evaluation(model, test)["loss"] == (4.5**2 + 3**2) / 2
    assert evaluation.per_example(model, test[:])["loss"].tolist() == [4.5**2, 3**2]
    assert evaluation.per_client(model, train)["loss"].tolist() == [(4**2 + 3**2) / 2]
