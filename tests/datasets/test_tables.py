"""One table gives one population, whichever library holds it."""

import io
import itertools
import string

import datasets
import federated_language as fl
import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import tff_xla
from tff_xla import data, learning

FRAME = pd.DataFrame(
    {
        "user": ["bo", "al", "bo", "cy", "al"],
        "age": pd.array([30, 41, 25, 7, 60], "Int64"),
        "height": np.float32([1.5, 1.1, 1.75, 1.2, 1.9]),
        "member": pd.array([True, False, True, True, False], "boolean"),
        "pet": pd.Categorical(
            ["dog", "cat", "cat", "eel", "dog"], ["eel", "dog", "cat"]
        ),
    }
)
COLUMNS = {"client": "user", "features": ["age", "height", "member"], "label": "pet"}
WANT = {
    "al": ([[41, 1.1, 0], [60, 1.9, 0]], [0, 1]),
    "bo": ([[30, 1.5, 1], [25, 1.75, 1]], [1, 0]),
    "cy": ([[7, 1.2, 1]], [2]),
}


def parquet(frame):
    frame.to_parquet(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


FORMS = {
    "pandas": lambda x: x,
    "another index": lambda x: x.set_axis([3, 3, 0, 9, 1]),
    "other order of columns": lambda x: x.iloc[:, ::-1],
    "arrow dtypes": lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
    "arrow": lambda x: pa.concat_tables(map(pa.table, (x[:2], x[2:]))),
    "polars": pl.from_pandas,
    "hugging face": lambda x: datasets.Dataset.from_pandas(
        x.astype({"pet": str})[::-1]
    ).select([4, 3, 2, 1, 0]),
    "parquet": lambda x: pl.read_parquet(parquet(x)),
    "csv": lambda x: pd.read_csv(io.StringIO(x.to_csv(index=False))),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_population(form):
    population = data.from_table(FORMS[form](FRAME), **COLUMNS)
    assert population.ids == ("al", "bo", "cy")
    assert data.classes(population) == {"pet": ("cat", "dog", "eel")}
    for client, (x, y) in WANT.items():
        got = population.client(client)
        np.testing.assert_array_equal(got[0], np.float32(x), strict=True)
        np.testing.assert_array_equal(got[1], np.int32(y), strict=True)


def test_codes_are_the_same_on_every_split():
    frame = FRAME.astype({"pet": str})
    both = data.from_table({"train": frame, "test": frame[3:]}, **COLUMNS)
    later = data.from_table(frame[3:], classes=data.classes(both["train"]), **COLUMNS)
    for test in both["test"], later:
        assert [test.client(name)[1].tolist() for name in test.ids] == [[1], [2]]


def test_a_partition_and_a_dict_of_columns():
    population = data.from_table(FRAME[["member", "pet"]], client={5: [4, 0], 2: []})
    assert jax.tree.map(list, population.client(5)) == {
        "member": [False, True],
        "pet": [1, 1],
    }
    assert population.client(2)["pet"].shape == (0,)


@pytest.mark.parametrize(
    ("column", "values", "match"),
    [
        (
            "age",
            pd.array([1, 2, None, 4, 5], "Int64"),
            "'age' has a missing value in row 2",
        ),
        ("height", [1, np.nan, 1, 1, 1], "'height' has a missing value in row 1"),
        ("user", ["a", "b", "c", None, "d"], "'user' has a missing value in row 3"),
        ("user", [1, 2, 2.5, 3, 4], "'user' has 2.5 in row 2"),
        ("age", [1, 2, 3, "n/a", 5], "'age' has a str in row 3"),
        ("age", list("abcde"), "'age' has text in row 0.*categorical"),
        ("age", pd.date_range("2020", periods=5), "'age' has a value of .*timestamp"),
        ("age", [[1], [2], [3, None], [4], [5]], "'age' has a missing value in row 2"),
    ],
)
def test_an_error_names_the_column_and_a_row(column, values, match):
    with pytest.raises(ValueError, match=match):
        data.from_table(FRAME.assign(**{column: values}), **COLUMNS)


def test_lists_and_images():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    rows = {
        "user": [1, 1],
        "image": list(map(Image.fromarray, pixels)),
        "tokens": [[7, 8, 9], [5]],
        "grid": pixels.tolist(),
    }
    frame = pd.DataFrame(rows | {"grid": list(pixels)})
    for table in frame, datasets.Dataset.from_dict(rows):
        got = data.from_table(table, client="user").client(1)
        assert got["image"].tolist() == got["grid"].tolist() == pixels.tolist()
        assert got["tokens"].values.tolist() == [[7, 8, 9], [5, 0, 0]]
        assert got["tokens"].mask.sum(1).tolist() == [3, 1]
    cut = data.from_table(frame, client="user", features="tokens", length=2).client(1)
    assert cut.values.tolist() == [[7, 8], [5, 0]]


X, Y = np.arange(12.0).reshape(6, 2), np.arange(6)
PARTS = {"a": slice(0, 2), "b": slice(2, 2), "c": slice(2, 6)}
PAIR, SCALARS = (
    (fl.TensorType(np.float32, [2]), np.int32),
    {"x": np.float32, "y": np.int32},
)


@pytest.mark.parametrize(
    ("member", "element"),
    [
        (lambda rows: (X[rows], Y[rows]), PAIR),
        (
            lambda rows: {"y": Y[rows].tolist(), "x": X[rows]},
            dict(zip("xy", PAIR, strict=True)),
        ),
        (
            lambda rows: pd.DataFrame(
                {"y": pd.array(Y[rows], "Int64"), "x": X[rows].sum(1)}
            ),
            SCALARS,
        ),
        (lambda rows: np.c_[X[rows], Y[rows]], fl.TensorType(np.float32, [3])),
    ],
)
def test_a_client_as_users_hold_it(member, element):
    data_type = fl.SequenceType(element)

    @tff_xla.computation(data_type)
    def total(examples):
        return examples.reduce(
            0.0, lambda s, e: 2 * s + sum(x.sum() for x in jax.tree.leaves(e))
        )

    comp = fl.federated_computation(
        lambda x: fl.federated_map(total, x), fl.FederatedType(data_type, fl.CLIENTS)
    )
    members = {name: member(rows) for name, rows in PARTS.items()}
    want = [np.polyval([0, *(X.sum(1) + Y)[rows]], 2) for rows in PARTS.values()]
    assert list(comp(tff_xla.Population(members))) == want
    if not isinstance(members["a"], tuple):
        assert list(comp(list(members.values()))) == want


def test_a_population_is_split_within_clients_or_by_client():
    population = learning.population((np.arange(30), -np.arange(30)), np.arange(30) % 4)
    train, test = data.train_test_split(population, 0.25)
    for client in population.ids:
        (x, y), (held, _) = train.client(client), test.client(client)
        assert sorted([*x, *held]) == list(range(client, 30, 4))
        assert len(held) == 2 and (y == -x).all()
    train, test = data.train_test_split(population, 0.25, by="client", seed=1)
    assert len(test) == 1 and sorted(train.ids + test.ids) == [0, 1, 2, 3]


def test_a_masked_loss_is_a_mean_over_tokens():
    sentences = [[1.0, 2.0, 3.0], [4.0], [5.0, 6.0], [], [9.0]]
    clients = learning.population(data.pad(sentences), [0, 0, 0, 1, 1])

    def loss(w, batch):
        return data.Masked((batch.values - w) ** 2 / 2, batch.mask), {
            "value": batch.values
        }

    model = learning.Model(loss, 0.0, clients)
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=2)
    state, metrics = process.next(process.initialize(), clients)
    tokens = np.concatenate(sentences)
    assert (state.params, metrics["value"]) == pytest.approx([tokens.mean()] * 2)
    assert (metrics["loss"], metrics["examples"]) == pytest.approx(
        (np.mean(tokens**2) / 2, 7)
    )
    longer = learning.population(data.pad(sentences, 9), [0] * 5)
    assert learning.Evaluation(model)(state, longer)["loss"] == pytest.approx(
        tokens.var() / 2
    )


SMALL = pd.DataFrame({"u": [1, 1, 2], "a": [1.0, 2, 3], "b": [10.0, 20, 30], "y": 0})


def test_tables_and_frames_take_the_first_ones_order_of_columns():
    other = SMALL[["y", "b", "u", "a"]]
    both = data.from_table({"train": SMALL, "test": other}, client="u", label="y")
    assert both["test"].client(2)[0].tolist() == [[3, 30]]
    with pytest.raises(ValueError, match="Not all tables have the column 'b'"):
        data.from_table({0: SMALL, 1: SMALL.drop(columns="b")}, client="u", label="y")
    frames = tff_xla.Population([(SMALL, SMALL.y), (other, SMALL.y)])
    np.testing.assert_array_equal(frames.client(1)[0], SMALL)


@pytest.mark.parametrize(
    "features", [SMALL.columns[1:3], iter("ab"), np.array([*"ab"])]
)
def test_features_are_any_iterable_of_names(features):
    clients = data.from_table(SMALL, client="u", features=features)
    assert clients.client(2).tolist() == [[3, 30]]


def test_a_partition_has_index_labels_masks_or_slices():
    table = SMALL[::-1]
    for rows in table.groupby("u").groups, {2: table.u == 2}, {2: slice(1)}:
        assert data.from_table(table, client=rows, features="a").client(2) == [3]


def test_a_dataset_whose_stored_values_would_mislead_is_refused():
    dataset = datasets.Dataset.from_pandas(SMALL)
    with pytest.raises(ValueError, match="Apply it with `map`"):
        data.from_table(dataset.with_transform(lambda rows: rows), client="u")
    pets = {
        pet: dataset.cast_column("y", datasets.ClassLabel(names=[pet]))
        for pet in ("cat", "dog")
    }
    with pytest.raises(ValueError, match=r"stand for \['cat'\] in one"):
        data.from_table(pets, client="u", label="y")


def test_integers_are_never_rounded():
    table = SMALL.assign(b=[1, 2**30, 1_700_000_001])
    for read in (
        lambda x: data.from_table(x, client="u", label="y"),
        lambda x: learning.population((x[["a", "b"]], x.y), x.u),
        lambda x: tff_xla.Population.from_columns((x[["a", "b"]], x.y), {2: [2]}),
    ):
        with pytest.raises(ValueError, match="'b' has the integer 1700000001 in row 2"):
            read(table)
        assert read(table.assign(b=2**30)).client(2)[0].tolist() == [[3, 2**30]]
    model = learning.Model(lambda w, x: x @ w, np.ones(2), np.ones((1, 2)))
    with pytest.raises(ValueError, match="'b' has the integer 1700000001 in row 2"):
        learning.Evaluation(model)(model.params, {0: table[["a", "b"]]})
    decimals = pa.table(table).set_column(
        2, "b", pa.array(table.b.tolist(), pa.decimal128(38))
    )
    assert data.from_table(decimals, client="u").client(2)["b"] == [1_700_000_001]


def test_frames_of_polars_are_read_with_the_same_care():
    frame = pl.DataFrame({"a": [0.5], "b": [3]})
    clients = tff_xla.Population([frame, frame[["b", "a"]]])
    assert clients.client(1).tolist() == [[0.5, 3]]
    model = learning.Model(lambda w, x: x @ w, np.ones(2), frame)
    with pytest.raises(ValueError, match="Feature 0 is the column 'b'"):
        learning.Evaluation(model)(model, learning.population(frame[["b", "a"]], [0]))
    late = frame.with_columns(b=1_700_000_001)
    for read in (
        lambda x: learning.population(x, [0]),
        lambda x: tff_xla.Population([x]),
    ):
        with pytest.raises(ValueError, match="'b' has the integer 1700000001 in row 0"):
            read(late)


def test_a_set_of_classes_is_sorted():
    classes = {"y": set(string.ascii_lowercase)}
    clients = data.from_table(
        SMALL.assign(y="c"), client="u", label="y", classes=classes
    )
    assert data.classes(clients)["y"] == tuple(string.ascii_lowercase)


def test_a_misspelt_name_in_classes_is_refused():
    with pytest.raises(ValueError, match="has 'Y', which is no column, and lacks 'y'"):
        data.from_table(SMALL.assign(y="c"), client="u", classes={"Y": ["d", "c"]})


READERS = {"pandas": pd.read_csv, "polars": pl.read_csv}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("column", "cells", "match"),
    [
        ("y", "9.5|120.0|?|30.25", r"'y' has '\?' in row 2.*not a number"),
        ("y", "0|1|1|-", "'y' has '-' in row 3"),
        ("y", '9|3|"4,5"|2', "'y' has '4,5' in row 2.*read as text"),
        ("y", "$9.50|$12|$3|$4", r"'y' has '\$9.50' in row 0"),
        ("x", "1.5|2.5|3.5|#DIV/0!", "'x' has '#DIV/0!' in row 3"),
        ("y", "1|0|1|one", "'y' has 'one' in row 3"),
        ("y", "hard|easy|hard |hard", "'y' has 'hard ' in row 2.*from 'hard'"),
        ("y", "Hard|easy|hard|hard", "'y' has 'Hard' in row 0.*from 'hard'"),
        ("y", "hard|easy|hard.|hard", "'y' has 'hard.' in row 2"),
        ("y", "hard|easy|hard|\uff48ard\u200b", "in row 3.*from 'hard'"),
        ("y", "hard|easy|?|hard", r"'y' has '\?' in row 2.*missing"),
        ("x", "a/1.jpg|a/2.jpg|3.PNG|4.png", "'x' has 'a/1.jpg'.*name of a file"),
        ("u", "ann|bob|ann|Ann", "'u' has 'Ann' in row 3.*from 'ann'"),
        ("u", "1.0|2.0|9007199254740993.0|3.0", "'u' has .* in row 2.*rounded id"),
    ],
)
def test_an_ambiguous_cell_is_named(reader, column, cells, match):
    columns = {"u": "aabb", "x": "1234", "y": "0101", column: cells.split("|")}
    text = "\n".join(map(",".join, [columns, *zip(*columns.values(), strict=True)]))
    table = READERS[reader](io.StringIO(text))
    for label in "y", None:
        if label or "missing" not in match:
            with pytest.raises(ValueError, match=match):
                data.from_table(table, client="u", label=label)


@pytest.mark.parametrize("reader", READERS)
def test_the_row_numbers_in_a_file_are_no_feature(reader):
    table = READERS[reader](io.StringIO(SMALL.to_csv()))
    with pytest.raises(ValueError, match="row numbers"):
        data.from_table(table, client="u", label="y")


@pytest.mark.parametrize(
    "labels",
    [
        ["0", "1", "0"],
        ["1", "many", "few"],
        ["sci.med", "None", "NA"],
        ["10001", "02134", "94110"],
        [*"1325" * 2],
        [*"Is it a dagger which I see before me?"],
        [*string.digits, *string.ascii_letters],
    ],
)
def test_strings_that_are_plainly_classes_get_codes(labels):
    table = pd.DataFrame({"u": 0, "x": 1.0, "y": labels})
    clients = data.from_table(table, client="u", label="y")
    assert clients.client(0)[1].tolist() == pd.Categorical(labels).codes.tolist()


@pytest.mark.parametrize("stray", "a? ")
def test_a_stray_among_letters_is_refused(stray):
    table = pd.DataFrame({"u": 0, "x": 1.0, "y": [*string.ascii_uppercase * 2, stray]})
    with pytest.raises(ValueError, match="in row 52"):
        data.from_table(table, client="u", label="y")


def test_a_categorical_column_hides_no_stray_among_numbers():
    def read(cells):
        table = SMALL.assign(a=pd.Categorical(cells))
        return data.from_table(table, client="u", label="y")

    with pytest.raises(ValueError, match=r"'a' has '\?' in row 1"):
        read(["9.5", "?", "120.0"])
    assert data.classes(read(["own", "?", "rent"]))["a"] == ("?", "own", "rent")


def test_generated_ids_may_differ_only_in_case():
    ids = sorted(map("".join, itertools.product("aAb7", repeat=3)))
    table = pd.DataFrame({"u": ids, "x": 1.0})
    assert data.from_table(table, client="u").ids == tuple(ids)
    assert learning.population(table.x, table.u).ids == tuple(ids)
    hexadecimal = [f"{i:04X}" for i in range(0, 2**16, 99)]
    with pytest.raises(ValueError, match="only in case"):
        learning.population(np.ones(663), [*hexadecimal, "00c6"])


def test_listed_classes_are_taken_as_they_are():
    classes = {"y": ["a", "A", "10"]}
    table = SMALL.assign(y=["A", "10", "a"])
    clients = data.from_table(table, client="u", label="y", classes=classes)
    assert clients.client(1)[1].tolist() == [1, 2]
    with pytest.raises(ValueError, match="such as 'a', have another type"):
        data.from_table(SMALL, client="u", label="y", classes=classes)


def test_an_error_names_the_table_and_the_index_label():
    tables = {"train": SMALL.assign(y="dog"), "test": SMALL.assign(y="Dog")[2:]}
    with pytest.raises(
        ValueError, match=r"table 'test' has 'Dog' in row 0.*label is 2"
    ):
        data.from_table(tables, client="u", label="y")
    with pytest.raises(ValueError, match="'a' has a str in row 0"):
        data.from_table(SMALL.assign(a=["?", 1, 2.5]), client="u", label="y")
    with pytest.raises(ValueError, match="'a' has '-' in row 1"):
        data.from_table(SMALL.assign(a=["True", "-", "False"]), client="u", label="y")
    posts = pd.DataFrame({"u": 0, "text": [f"post {i}" for i in range(30)]})
    with pytest.raises(ValueError, match="free text"):
        data.from_table(posts, client="u")


def test_the_class_labels_of_a_dataset_are_its_classes():
    dataset = datasets.Dataset.from_pandas(SMALL.assign(y=[0, -1, 1]))
    dataset = dataset.cast_column("y", datasets.ClassLabel(names=["dog", "cat"]))
    clients = data.from_table(dataset, client="u", label="y")
    assert data.classes(clients) == {"y": ("dog", "cat")}
    classes = {"y": ["ant", "cat", "dog"]}
    clients = data.from_table(dataset, client="u", label="y", classes=classes)
    assert [clients.client(i)[1].tolist() for i in (1, 2)] == [[2, -1], [1]]


def test_a_mask_with_ids_for_its_index_picks_those_ids():
    users = pd.Series(["ann", "bob", "eve", "eve"])
    clients, mask = learning.population(np.ones(4), users), users.value_counts() >= 2
    assert clients[mask].ids == clients[dict(mask)].ids == ("eve",)
    assert clients[pd.Series([True, False, False])].ids == ("ann",)
    with pytest.raises(ValueError, match="only one of the two has 'joe'"):
        clients[mask.rename({"bob": "joe"})]
    numbered, mask = tff_xla.Population({1: [], 0: []}), pd.Series([True, False])
    assert numbered[mask.rename_axis("user")].ids == (0,)
    with pytest.raises(ValueError, match="of ids or of positions"):
        numbered[mask]


def test_lists_have_a_mask_in_all_tables_if_in_any():
    tables = {
        name: pd.DataFrame({"u": 0, "t": lists})
        for name, lists in {"train": [[1, 2, 3], [1]], "test": [[4, 5]]}.items()
    }
    values, mask = data.from_table(tables, client="u", features="t")["test"].client(0)
    assert values.tolist() == [[4, 5]] and mask.all()


def test_a_split_takes_a_tuple_of_examples_by_example():
    rows = np.arange(24.0).reshape(8, 3)
    _, test = data.train_test_split(tff_xla.Population([(*rows,), (*rows[:4],)]), 0.25)
    assert [np.shape(test.client(i)) for i in (0, 1)] == [(2, 3), (1, 3)]
    _, test = data.train_test_split(tff_xla.Population([(rows, rows[:, 0]), ()]), 0.25)
    assert [x.shape for x in test.client(0)] == [(2, 3), (2,)]
    with pytest.raises(ValueError, match="or examples in a list"):
        data.train_test_split(tff_xla.Population([(*rows,)]))
    three = tff_xla.Population([(rows, rows[:, 0], rows[:, 1])])
    assert len(data.train_test_split(three, 0.25)[1].client(0)[2]) == 2
