"""Checkpoints: Orbax directories `round_<n>`, of arrays and a JSON manifest.

The manifest has the format's version, the name, dtype, shape and checksum of each
array, the ids in each client store, and the training loop's notes.
"""

import ast
import copy
import itertools
import json
import os
import warnings
import zlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._data import ClientStore
from tff_xla.learning._federated import PyTree, T, is_key
from tff_xla.learning._models import Model
from tff_xla.learning._training import folders
from tff_xla.learning._training.folders import Directory

if TYPE_CHECKING:  # Orbax is slow to import.
    import orbax.checkpoint as ocp
    from etils import epath

VERSION = 1
_KEPT = 2  # How many of the newest checkpoints are not deleted.


class Checkpoint(NamedTuple):
    round: int
    state: PyTree
    notes: dict[str, Any]  # JSON, with which `train` recognises its run.


class _Weights(NamedTuple):
    params: PyTree
    model_state: PyTree


def save_checkpoint(directory: Directory, number: int, state: PyTree) -> None:
    """Writes a checkpoint, for a training loop of your own.

    The newest two checkpoints are kept, and nothing else in `directory` is ever
    deleted. A write that is interrupted leaves the earlier ones as they were.

    Args:
        directory: Where to write the folder `round_<number>`. It may begin with `~` or
            `gs://`.
        number: How many rounds have run. It must exceed that of any checkpoint there.
        state: A pytree of arrays, PRNG keys and `ClientStore`s, such as a `State`.

    Examples:
        >>> import os
        >>> learning.save_checkpoint("run", 7, {"w": np.ones(2)})
        >>> os.listdir("run")
        ['round_7']
    """
    write(directory, Checkpoint(_checks.count("number", number, 0), state, {}))


def load_checkpoint(directory: Directory, like: T) -> tuple[int, T]:
    """Reads the newest checkpoint that `save_checkpoint` or `train` has written.

    Args:
        directory: Where the checkpoints are.
        like: A state with the same structure, shapes and dtypes, such as that of
            `process.initialize()`. Each array is put on the devices that it has here.

    Returns:
        The checkpoint's round, and its state.

    Raises:
        FileNotFoundError: If there is no checkpoint.
        ValueError: If it is damaged, or does not fit `like`.

    Examples:
        >>> learning.save_checkpoint("run", 7, {"w": np.ones(2)})
        >>> learning.load_checkpoint("run", like={"w": np.zeros(2)})
        (7, {'w': array([1., 1.])})
    """
    found = read(directory, like) if folders.resolve(directory).is_dir() else None
    if found is None:
        raise FileNotFoundError(f"There is no checkpoint in {directory}.")
    return found.round, found.state


def load_weights(directory: Directory, model: Model) -> Model:
    """Reads only the weights of the newest checkpoint, whatever algorithm wrote it.

    Args:
        directory: Where the checkpoints are.
        model: The model that was trained. It stays as it is.

    Returns:
        A copy of the model with the trained `params` and `state`, to evaluate or to
        train further. Weights that were `local` have their initial values.

    Raises:
        FileNotFoundError: If there is no checkpoint.
        ValueError: If it is damaged, or its weights do not fit the model.

    Examples:
        >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
        >>> process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1)
        >>> state, _ = process.next(process.initialize(), [[4.0]])
        >>> learning.save_checkpoint("run", 1, state)
        >>> float(learning.load_weights("run", model).params)
        4.0
    """
    like = _Weights(model.params, model.state)
    found = (
        read(directory, like, only=like._fields)
        if folders.resolve(directory).is_dir()
        else None
    )
    if found is None:
        raise FileNotFoundError(f"There is no checkpoint in {directory}.")
    trained = copy.copy(model)
    trained.params, trained.state = found.state
    return trained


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
        earlier = _rounds(manager)
        if earlier and earlier[-1] >= checkpoint.round:
            raise FileExistsError(
                f"{directory} already has round {earlier[-1]}. Use another directory."
            )
        folders.require_free(folders.of_round(manager.directory, checkpoint.round))
        if checkpoint.round in manager.all_steps():
            raise FileExistsError(
                f"{directory} already has a folder for round {checkpoint.round}, which "
                "is no checkpoint. Move it, or use another directory."
            )
        manager.save(checkpoint.round, args=items, force=True)
        for number in [*earlier, checkpoint.round][:-_KEPT]:
            if _is_all_ours(folders.of_round(manager.directory, number), number):
                manager.delete(number)


def read(
    directory: Directory, like: PyTree, only: Collection[str] = ()
) -> Checkpoint | None:
    """Returns the newest checkpoint, if any, perhaps with `only` some fields."""
    import orbax.checkpoint as ocp

    with _manager(directory) as manager:
        if not (numbers := _rounds(manager)):
            _warn_of_literal(directory)
            return None
        number = numbers[-1]
        path = folders.of_round(manager.directory, number)

        def restore(item: str, args: ocp.args.CheckpointArgs) -> PyTree:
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
    if only:
        wanted = [name.partition("/")[0] in only for name, *_ in body["arrays"]]
        arrays = list(itertools.compress(arrays, wanted))
        body["arrays"] = list(itertools.compress(body["arrays"], wanted))
    _require_same_arrays(path, body, like)
    state = _unflatten(like, iter(arrays), iter(body["stores"]))
    return Checkpoint(body["round"], state, body["notes"])


def _manager(directory: Directory) -> "ocp.CheckpointManager":
    import orbax.checkpoint as ocp

    # With `max_to_keep`, Orbax would delete any folder that has such a name.
    options = ocp.CheckpointManagerOptions(
        step_prefix=folders.PREFIX, enable_async_checkpointing=False
    )
    return ocp.CheckpointManager(folders.resolve(directory), options=options)


def _rounds(manager: "ocp.CheckpointManager") -> list[int]:
    return sorted(
        number
        for number in manager.all_steps()
        if folders.is_checkpoint(folders.of_round(manager.directory, number))
    )


def _is_all_ours(folder: "epath.Path", number: int) -> bool:
    """A checkpoint that was added to, renamed or linked is now the user's."""
    if folders.foreign(folder):
        return False
    try:
        manifest = json.loads((folder / "manifest" / "metadata").read_text())
        return _verified(manifest, folder)["round"] == number
    except (OSError, ValueError):
        return False


def _warn_of_literal(directory: Directory) -> None:
    """Version 0.1.0 took `~` and `gs:` for the names of local folders."""
    literal, meant = os.path.abspath(directory), folders.resolve(directory)
    if literal != os.fspath(meant) and os.path.isdir(literal):
        warnings.warn(
            f"There is no checkpoint in {meant}. To go on from those in {literal}, "
            "move them there.",
            stacklevel=4,
        )


def _verified(manifest: object, path: Directory) -> dict[str, Any]:
    """Returns the body of a manifest, if its version and its checksum are right."""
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


def _damaged(path: Directory, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint {path} is truncated or corrupt: {cause}. Move it away to go "
        "on from the one before."
    )


def _require_same_arrays(path: Directory, body: dict[str, Any], like: PyTree) -> None:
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


def _describe(array: np.ndarray) -> list[object]:
    return [array.dtype.name, list(array.shape)]


def _checksum(value: object) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def _flatten(state: PyTree) -> tuple[list[tuple[str, np.ndarray]], list[list[str]]]:
    """Lists the arrays with their names, and the ids in each client store.

    A store gives its initial state, and then its clients' states stacked. The names of
    the stacks end in `*`, since their shapes may differ between two states of one run.
    """
    named, stores = [], []
    for path, leaf in jax.tree.leaves_with_path(state):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if isinstance(leaf, ClientStore):
            stores.append(list(map(ascii, leaf.ids)))
            for tree, end in (leaf.initial, ""), (leaf.stacked(leaf.ids), "*"):
                named += [(f"{name}/{n}{end}", x) for n, x in _flatten(tree)[0]]
            continue
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if array.dtype.kind in "OSU":
            raise TypeError(f"A checkpoint holds only numbers, but {name} is {leaf!r}.")
        named.append((name, array))
    return named, stores


def _unflatten(like: T, arrays: Iterator[Any], ids: Iterator[list[str]]) -> T:
    """Undoes `_flatten`. Each array gets the type and the devices it has in `like`."""

    def restored(leaf: PyTree) -> PyTree:
        if isinstance(leaf, ClientStore):
            held = list(map(ast.literal_eval, next(ids)))
            initial, stacks = _unflatten([leaf.initial] * 2, arrays, ids)
            rows = (jax.tree.map(lambda x, i=i: x[i], stacks) for i in range(len(held)))
            return ClientStore(initial).updated(held, rows)
        array = next(arrays)
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array):
            return jax.device_put(array, leaf.sharding if leaf.committed else None)
        return array.item() if type(leaf) in (bool, int, float) else array

    return jax.tree.map(restored, like)


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and is_key(leaf)
