"""LEAF's files, and TFF's. `record_tff.py` made the latter, and TFF's answers."""

import contextlib
import functools
import http.server
import json
import lzma
import pathlib
import sqlite3
import threading

import numpy as np
import optax
import pytest

from tff_xla import data, learning

RECORDED = pathlib.Path(__file__).parent / "recorded"
TFF = np.load(RECORDED / "examples.npz")


def database(folder, name):
    path = folder / f"{name}.sqlite"
    path.write_bytes(lzma.decompress((RECORDED / f"{name}.sqlite.lzma").read_bytes()))
    return path


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "name", ["emnist_all", "cifar100", "shakespeare", "stackoverflow"]
)
def test_from_tff_gives_tffs_examples(tmp_path, name, lazy):
    split = "all_test" if name == "emnist_all" else "test"
    population = data.from_tff(database(tmp_path, name), split, lazy=lazy)
    assert population.ids == ("b1", "c2", "f0")
    got = {
        f"{name}/{client}/raw/{key}": x.astype(bytes) if x.dtype == object else x
        for client in population.ids
        for key, x in population.client(client).items()
    }
    assert got.keys() == {key for key in TFF if key.startswith(name) and "raw" in key}
    for key, x in got.items():
        np.testing.assert_array_equal(x, TFF[key], strict=True)


@pytest.mark.parametrize("preprocess", [None, lambda x: (x["label"], x["pixels"])])
def test_a_lazy_population_trains(tmp_path, preprocess):
    population = data.from_tff(
        database(tmp_path, "emnist_all"), "all_test", preprocess=preprocess, lazy=True
    )
    model = learning.Model(
        lambda w, x: w * x[0 if preprocess else "label"], 0.0, population
    )
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=2)
    labels = [TFF[f"emnist_all/{client}/raw/label"] for client in population.ids]
    state, _ = process.next(process.initialize(), population)
    assert -state.params == pytest.approx(np.concatenate(labels).mean())


def test_names_are_never_a_part_of_a_query(tmp_path):
    (folder := tmp_path / "what? #1%").mkdir()
    path, name = database(folder, "shakespeare"), "O'Neill\"; --"
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        for table in "examples", "client_metadata":
            connection.execute(
                f"UPDATE {table} SET client_id = ? WHERE client_id = 'f0'", [name]
            )
    assert len(data.from_tff(path, "test", lazy=True).client(name)["snippets"]) == 3
    with pytest.raises(ValueError, match=r"no split .* only \['test', 'train'\]"):
        data.from_tff(path, "x' OR '1' = '1")


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda x: b"", "is empty"),
        (lambda x: x[:-5000], "cut short"),
        (lambda x: b"user,x\n", "not an SQLite"),
        (
            lambda x: x.replace(b"client_metadata", b"somebody_elsess"),
            "not one of TFF's",
        ),
    ],
)
def test_a_bad_database_is_named(tmp_path, damage, match):
    path = database(tmp_path, "cifar100")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=match):
        data.from_tff(path, "train")


@contextlib.contextmanager
def serving(folder, cut=False):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            target.write(source.read(500 if cut else -1))

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("get", [data.emnist, data.cifar100, data.shakespeare])
def test_a_standard_data_set_is_preprocessed_as_in_tff(tmp_path, get):
    with serving(RECORDED) as source:
        get(cache_dir=tmp_path, source=source)
    _, test = get(cache_dir=tmp_path, source="file:///nowhere")  # It is cached.
    [path] = tmp_path.iterdir()
    for client in test.ids:
        for i, x in enumerate(test.client(client)):
            np.testing.assert_allclose(
                x, TFF[f"{path.stem}/{client}/ready/{i}"], atol=1e-5
            )


def test_a_download_that_fails_leaves_nothing(tmp_path):
    (tmp_path / "cifar100.sqlite.lzma").write_bytes(lzma.compress(b"<html>"))
    for folder, cut in (RECORDED, True), (tmp_path, False), (tmp_path / "no", False):
        with (
            serving(folder, cut) as source,
            pytest.raises(OSError, match="nothing of it"),
        ):
            data.cifar100(cache_dir=tmp_path / "cache", source=source)
        assert not list((tmp_path / "cache").iterdir())


def leaf(**users):
    counts = [len(own["y"]) for own in users.values()]
    return json.dumps({"users": list(users), "num_samples": counts, "user_data": users})


ANN = {"x": [[0.5, 1], [2, 3]], "y": [1.0, 0.0]}


def test_a_folder_of_leaf_files(tmp_path):
    (tmp_path / "a.json").write_text(leaf(ann=ANN, nil={"x": [], "y": []}), "utf-8-sig")
    (tmp_path / "b.json").write_text(leaf(bo={"y": [4], "x": [[7, 8]]}), "utf-16")
    population = data.from_leaf(tmp_path)
    assert population.ids == ("ann", "nil", "bo")
    for got, want in zip(
        population.client("ann"), (np.float32(ANN["x"]), np.int32([1, 0])), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)
    assert population.client("bo")[0].tolist() == [[7, 8]]


def test_text_in_a_leaf_file(tmp_path):
    (path := tmp_path / "a.json").write_text(
        leaf(ann={"x": ["ab", "é"], "y": ["c", " "]})
    )
    x, y = data.from_leaf(path).client("ann")
    assert (x.values.tolist(), y.tolist()) == ([[97, 98], [233, 0]], [99, 32])
    x, y = data.from_leaf(path, preprocess=lambda x, y: (len(x), y == "c")).client(
        "ann"
    )
    assert (x.tolist(), y.tolist()) == ([2, 1], [True, False])


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("", "cut short"),
        (leaf(ann=ANN)[:-9], "cut short"),
        ("[1, 2]", "not in LEAF's format"),
        (leaf(ann=ANN | {"y": [1]}), r"count \[2, 1\]"),
        (leaf(ann=ANN | {"y": [1, None]}), "Example 1 of `y` of the user 'ann'"),
        (leaf(ann=ANN | {"y": ["1", "0"]}), "strings such as '1'"),
        (leaf(ann=ANN | {"y": ["?", "0"]}), "strings such as '0'"),
        (leaf(ann=ANN | {"y": ["f", "F"]}), "differs from 'f' only in case"),
        (
            leaf(ann=ANN, bo=ANN | {"y": ["?", "?"]}),
            "Example 0 of `y` of the user 'bo'",
        ),
        (leaf(ann=ANN | {"x": ["17.jpg", "42.jpg"]}), "name of a file.*preprocess"),
        (leaf(ann=ANN | {"x": ["0.5", "1"]}), "number that was read as text"),
        (leaf(ann=ANN, bo={"x": [3], "y": [1]}), "Example 0 of `x` of the user 'bo'"),
        (
            leaf(ann=ANN, bo={"x": [[0, 1], [2, 2**24 + 1]], "y": [0, 1]}),
            "Example 1 of `x` of the user 'bo' .* has 16777217.*would round",
        ),
    ],
)
def test_a_bad_leaf_file_is_named(tmp_path, text, match):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=match):
        data.from_leaf(path)


def test_leafs_shakespeare_test_split_is_read(tmp_path):
    """LEAF leaves out 79 test examples that overlap training, but counts them."""
    text = "to be or not to be " * 5
    user = {"x": [text[i : i + 80] for i in range(3)], "y": list(text[80:83])}
    content = {"users": ["ann"], "num_samples": [3 + 79], "user_data": {"ann": user}}
    (tmp_path / "all_data_test_8.json").write_text(json.dumps(content))
    x, y = data.from_leaf(tmp_path).client("ann")
    assert ["".join(map(chr, row)) for row in x] == user["x"]
    assert list(map(chr, y)) == user["y"]


def test_a_random_preprocess_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    (path := tmp_path / "a.json").write_text(leaf(ann=ANN))
    with pytest.raises(ValueError, match="`preprocess` gives other results"):
        data.from_leaf(path, preprocess=lambda x, y: (x + rng.normal(size=2), y))
    in_place = data.from_leaf(path, preprocess=lambda x, y: (x.pop(), y))
    assert in_place.client("ann")[0].tolist() == [1, 3]
    with pytest.raises(ValueError, match="`preprocess` gives other results"):
        data.from_tff(
            database(tmp_path, "cifar100"),
            "test",
            preprocess=lambda x: x["image"] * rng.random(),
        )


def test_celeba_has_the_shapes_and_dtypes_that_tff_gives(tmp_path):
    def field(number, body):
        size, length = len(body), b""
        while size > 127:
            length, size = length + bytes([size & 127 | 128]), size >> 7
        return bytes([number << 3 | 2]) + length + bytes([size]) + body

    image = np.arange(84 * 84 * 3) % 101
    features = {"image": image.tolist(), "smiling": [1], "young": [0], "own": [3]}
    entries = (
        field(1, field(1, name.encode()) + field(2, field(3, field(1, bytes(x)))))
        for name, x in features.items()
    )
    path = database(tmp_path, "cifar100")
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        query = "UPDATE examples SET serialized_example_proto = ?"
        connection.execute(query, [field(1, b"".join(entries))])
    client = data.from_tff(path, "test").client("b1")
    want = {
        "image": image.reshape(84, 84, 3),
        "smiling": True,
        "young": False,
        "own": 3,
    }
    for name, x in want.items():
        np.testing.assert_array_equal(client[name], np.array([x]), strict=True)
