"""Where checkpoints go, and that nothing else there is touched."""

import os
import pathlib
import shutil

import numpy as np
import pytest
from etils.epath import backend, gpath

# Orbax has no public way to stand in for a bucket.
from orbax.checkpoint._src.path import gcs_utils

from tff_xla import learning

FORMAT_1 = pathlib.Path(__file__).parent / "data" / "checkpoint_1" / "round_4"


def save(directory, *numbers):
    for number in numbers:
        learning.save_checkpoint(directory, number, np.full(2, number))


def newest(directory):
    number, state = learning.load_checkpoint(directory, np.zeros(2, int))
    assert state.tolist() == [number] * 2
    return number


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def test_only_checkpoints_that_are_all_ours_are_deleted(tmp_path):
    run = tmp_path / "run"
    names = "round_0/notes.txt", "round_99/plot.png", "round_1", "round_x/a", "notes"
    mine = [write(run / name) for name in names]
    shutil.copytree(FORMAT_1, run / "round_4")
    shutil.copytree(FORMAT_1, run / "round_3")
    shutil.copytree(FORMAT_1, tmp_path / "round_4")
    (run / "round_2").symlink_to(tmp_path / "round_4")
    save(run, 5, 6)
    mine += [write(run / "round_5/best.txt"), write(run / "round_6/arrays/d/notes")]
    save(run, 7, 8, 9)
    assert newest(run) == 9
    assert {path.read_text() for path in mine} == {"mine"}
    left = {f"round_{n}" for n in (0, 1, 2, 3, 5, 6, 8, 9, 99, "x")}
    assert set(os.listdir(run)) == left | {"notes"}
    assert (run / "round_2/manifest/metadata").exists()


@pytest.mark.parametrize(
    "name", ["round_1", "round_1/a", "round_1.orbax-checkpoint-tmp/arrays/a"]
)
def test_what_is_in_the_way_is_named_and_not_overwritten(tmp_path, name):
    mine = write(tmp_path / name)
    with pytest.raises(FileExistsError, match=f"{name} is in the way"):
        save(tmp_path, 1)
    assert mine.read_text() == "mine"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save("~/run", 1)
    assert newest(pathlib.Path("~/run")) == newest(tmp_path / "home/run") == 1
    assert os.listdir() == ["home"]


@pytest.mark.parametrize("url", ["store://b/run", "s3://b", pathlib.Path("hdfs://b")])
def test_an_unknown_scheme_is_refused_and_makes_no_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for use in lambda: save(url, 1), lambda: newest(url):
        with pytest.raises(ValueError, match="Use a local directory or `gs://`"):
            use()
    assert os.listdir() == []


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Puts a local folder behind each way that Orbax has to reach `gs://`."""

    def local(x):
        return x.replace("gs://", f"{tmp_path}/") if isinstance(x, str) else x

    class Backend:
        def __getattr__(self, name):
            method = getattr(backend.os_backend, name)
            return lambda *args, **kwargs: method(*map(local, args), **kwargs)

    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, "gs", Backend())
    monkeypatch.setattr(
        gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo()
    )
    monkeypatch.setattr(
        gcs_utils,
        "get_kvstore_for_gcs",
        lambda path: {"driver": "file", "path": local(os.fspath(path))},
    )
    for client in "_get_storage_client", "_get_storage_control_client":
        monkeypatch.setattr(gcs_utils, client, lambda: pytest.fail("It left the mock."))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "mock"


def test_a_bucket_is_left_to_orbax(bucket):
    mine = write(bucket / "run/round_5/notes.txt")
    save("gs://mock/run", 1, 2, 3)
    assert newest(pathlib.Path("gs://mock/run")) == 3
    # There a folder without Orbax's mark of success is an interrupted write.
    (bucket / "run/round_3/commit_success.txt").unlink()
    assert newest("gs://mock/run") == 2
    save("gs://mock/run", 3)
    with pytest.raises(FileExistsError, match="gs://mock/run/round_5/notes"):
        save("gs://mock/run", 5)
    assert sorted(os.listdir(bucket / "run")) == ["round_2", "round_3", "round_5"]
    assert mine.exists() and os.listdir() == ["mock"]
