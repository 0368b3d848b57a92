"""Checkpoints: Orbax directories `round_<n>`, of arrays and a JSON manifest.

The manifest has the format's version, the name, dtype, shape and checksum of each
array, the ids in each client store, and the training loop's notes.
"""

import ast
import json
import os
import pathlib
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_xla.learning import _checks, _store

VERSION = 1
_KEPT = 2

Directory = str | os.PathLike[str]


class Checkpoint(NamedTuple):
    round: int
    state: Any
    notes: dict[str, Any]


def save_checkpoint(directory: Directory, number: int, state: Any) -> None:
    """Writes the state after round `number`, and keeps only the one before it too.

    `state` is a pytree of arrays, keys and `ClientStore`s. A write that is interrupted
    leaves the earlier checkpoints as they were.
    """
    write(directory, Checkpoint(_checks.count("number", number, 0), state, {}))


def load_checkpoint(directory: Directory, like: Any) -> tuple[int, Any]:
    """Returns the newest checkpoint's round and state.

    `like` gives the state's structure and devices, as `process.initialize()` does.
    """
    found = read(directory, like) if os.path.isdir(directory) else None
    if found is None:
        raise FileNotFoundError(f"There is no checkpoint in {directory}.")
    return found.round, found.state


def write(directory: Directory, checkpoint: Checkpoint) -> None:
    import orbax.checkpoint as ocp

    named, stores = _flatten(checkpoint.state)
    body = {
        "round": checkpoint.round,
        "arrays": [[name, _describe(x), _checksum(x)] for name, x in named],
        "stores": stores,
        "notes": checkpoint.notes,
    }
    manifest = {"version": VERSION, "checksum": _checksum(body), "body": body}
    # Orbax refuses empty arrays, and a checkpoint with none.
    arrays = {str(i): x for i, (_, x) in enumerate(named) if x.size}
    items = ocp.args.Composite(
        manifest=ocp.args.JsonSave(manifest),
        arrays=ocp.args.PyTreeSave(arrays | {"round": np.array(checkpoint.round)}),
    )
    with _manager(directory) as manager:
        newest = manager.latest_step()
        if newest is not None and newest >= checkpoint.round:
            raise FileExistsError(
                f"{directory} already has round {newest}. Use another directory."
            )
        manager.save(checkpoint.round, args=items, force=True)


def read(directory: Directory, like: Any) -> Checkpoint | None:
    """Returns the newest checkpoint, or `None` if there is none."""
    import orbax.checkpoint as ocp

    with _manager(directory) as manager:
        if (number := manager.latest_step()) is None:
            return None
        path = pathlib.Path(directory, f"round_{number}")

        def restore(item: str, args: Any) -> Any:
            try:
                only = ocp.args.Composite(**{item: args})
                return manager.restore(number, args=only)[item]
            except (MemoryError, PermissionError):
                raise
            except Exception as error:  # Each layer under Orbax has errors of its own.
                raise _damaged(path, f"its {item} cannot be read") from error

        body = _verified(restore("manifest", ocp.args.JsonRestore()), path)
        stored = restore("arrays", ocp.args.PyTreeRestore())
    arrays = []
    for i, (name, (dtype, shape), checksum) in enumerate(body["arrays"]):
        array = np.asarray(stored.get(str(i), np.zeros(0, dtype)))
        if array.size != np.prod(shape) or _checksum(array) != checksum:
            raise _damaged(path, f"the checksum of {name} is wrong")
        arrays.append(array.reshape(shape))
    _require_same_arrays(path, body, like)
    state = _unflatten(like, iter(arrays), iter(body["stores"]))
    return Checkpoint(body["round"], state, body["notes"])


def _manager(directory: Directory) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        max_to_keep=_KEPT, step_prefix="round", enable_async_checkpointing=False
    )
    return ocp.CheckpointManager(os.path.abspath(directory), options=options)


def _verified(manifest: Any, path: pathlib.Path) -> Any:
    if not isinstance(manifest, dict) or "version" not in manifest:
        raise _damaged(path, "its manifest has no version")
    if manifest["version"] != VERSION:
        raise ValueError(
            f"The checkpoint {path} has the format version {manifest['version']!r}, "
            f"and this tff_xla reads version {VERSION}. Upgrade tff_xla."
        )
    if manifest.get("checksum") != _checksum(manifest.get("body")):
        raise _damaged(path, "the checksum of its manifest is wrong")
    return manifest["body"]


def _damaged(path: pathlib.Path, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint {path} is truncated or corrupt: {cause}. Move it away to go "
        "on from the one before."
    )


def _require_same_arrays(path: pathlib.Path, body: Any, like: Any) -> None:
    found = {name: kind for name, kind, _ in body["arrays"] if not name.endswith("*")}
    named, _ = _flatten(like)
    wanted = {name: _describe(x) for name, x in named if not name.endswith("*")}
    if list(found.items()) != list(wanted.items()):
        odd = (n for n in found | wanted if found.get(n) != wanted.get(n))
        name = next(odd, "the order of its arrays")
        raise ValueError(
            f"The checkpoint {path} is of another model or process: for {name} it has "
            f"{found.get(name)}, and this state has {wanted.get(name)}. Use another "
            "directory."
        )


def _describe(array: np.ndarray) -> list[Any]:
    return [array.dtype.name, list(array.shape)]


def _checksum(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def _flatten(state: Any) -> tuple[list[tuple[str, np.ndarray]], list[list[str]]]:
    """Lists the named arrays, and each store's ids. Its states' names end in `*`."""
    named, stores = [], []
    for path, leaf in jax.tree.leaves_with_path(state):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if isinstance(leaf, _store.ClientStore):
            stores.append(list(map(ascii, leaf.ids)))
            for tree, end in (leaf.initial, ""), (leaf.stacked(leaf.ids), "*"):
                named += [(f"{name}/{n}{end}", x) for n, x in _flatten(tree)[0]]
            continue
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if array.dtype.kind in "OSU":
            raise TypeError(f"A checkpoint holds only numbers, but {name} is {leaf!r}.")
        named.append((name, array))
    return named, stores


def _unflatten(like: Any, arrays: Any, stores: Any) -> Any:
    def restored(leaf: Any) -> Any:
        if isinstance(leaf, _store.ClientStore):
            ids = list(map(ast.literal_eval, next(stores)))
            initial, stacks = _unflatten([leaf.initial] * 2, arrays, stores)
            rows = (jax.tree.map(lambda x, i=i: x[i], stacks) for i in range(len(ids)))
            return _store.ClientStore(initial).updated(ids, rows)
        array = next(arrays)
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array):
            return jax.device_put(array, leaf.sharding if leaf.committed else None)
        return array.item() if type(leaf) in (bool, int, float) else array

    return jax.tree.map(restored, like)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
        leaf.dtype, jax.dtypes.prng_key
    )
