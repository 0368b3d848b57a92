"""Runs a user's module with other weights, and leaves it as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tff_xla._src.frontends.torch import aliases, substitutes, watching

# A layer's attributes and each dict, list and set in them, with a copy of each.
_Record = list[tuple[Any, Any]]
_PLAIN = "builtins", "collections"  # A subclass from elsewhere may refuse to be filled.
_BATCH_NORMS = torch.nn.BatchNorm1d.__base__


class Snapshot:
    """A module's attributes as they are now.

    A copy of the module would not do, since hooks and losses may refer to the original.

    Attributes:
        weights: The parameters and buffers by name. A tied one has its first name.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._layers = module, dict(module.named_modules())
        named = [*module.named_parameters(), *module.named_buffers()]
        names = {id(x): name for name, x in reversed(named)}
        self.weights = {name: x for name, x in named if names[id(x)] == name}
        _require_usable(self._layers, self.weights)
        trained = aliases.Trained(self.weights)
        for name, x in self.weights.items():
            trained.require_apart(x, name)
        # PyTorch's public setters would run hooks, and refuse a fake parameter.
        self._places = [
            (table, key, names[id(x)])
            for layer in self._layers.values()
            for table in (layer._parameters, layer._buffers)
            for key, x in table.items()
            if x is not None
        ]
        self._first = self._records()
        self._left: dict[str, _Record] = {}  # By the last call.

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """The layers of a copy keep their attributes in new dicts."""
        vars(self).update(attributes)
        for name, record in self._first.items():
            record[0] = vars(self._layers[name]), record[0][1]

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Gives the module its first attributes for a while."""
        now = _record([x for each in self._first.values() for x, _ in each])
        try:
            for record in self._first.values():
                _restore(record)
            yield
        finally:
            _restore(now)

    @contextlib.contextmanager
    def holding(
        self, weights: Mapping[str, Tensor], training: bool
    ) -> Iterator[dict[str, Tensor]]:
        """Gives the module these weights for a while.

        Yields:
            A dict that is then filled with the weights that were assigned to.
        """
        assigned: dict[str, Tensor] = {}
        with self.as_it_was():
            for table, key, name in self._places:
                table[key] = weights[name]
            for name, x in self.weights.items():
                for key, value in vars(x).items():  # Such as a flag against decay.
                    vars(weights[name]).setdefault(key, value)
                # PyTorch's own mark, with which `isinstance` takes it for a parameter.
                weights[name]._is_param = isinstance(x, torch.nn.Parameter)
            if not training:
                self.module.eval()
            for layer in self._layers.values():
                if isinstance(layer, _BATCH_NORMS) and layer.momentum is None:
                    layer.momentum = substitutes.CumulativeAverage(layer)
            by_id = {id(x): weights[k] for k, x in self.weights.items()}
            trained = aliases.Trained(self.weights)

            def stand_in(x: Tensor) -> Tensor:
                """The code may reach a weight by another way than its module."""
                trained.require_apart(x := by_id.get(id(x), x))
                return x

            with _Operands(stand_in):
                yield assigned
            for table, key, name in self._places:
                if (new := table[key]) is not weights[name]:
                    assigned[name] = _require_like(name, weights[name], new)
                table[key] = self.weights[name]
            self._left = self._records()

    def require_stateless(self, is_unchanged: Callable[[], bool]) -> list[str]:
        """Raises if a second call differs from the first, which has just been made.

        Returns:
            The layers that it had to reset, since they keep a tensor that is made
            without the weights and the batch. Pass them to `require_caches`.
        """
        reset = [
            name
            for name, record in self._left.items()
            if not all(map(watching.varies, _new_tensors(record, self._first[name])))
        ]
        with self._continuing([name for name in self._left if name not in reset]):
            same = is_unchanged()
        self.forget_calls()
        if not same:
            refuse_change("The operations change")
        return reset

    def require_caches(self, names: Sequence[str], call: Callable[[], object]) -> None:
        """Calls twice in one trace, and raises if these layers keep more than a cache.

        A cache is the same for all data, and the second call leaves it as it is.
        """
        call()
        kept = [
            (name, x, x._version)  # PyTorch's count of writes has no public name.
            for name in names
            for x in _new_tensors(self._left[name], self._first[name])
            if not hasattr(x, "_is_param")
        ]
        read: dict[int, Tensor] = {}
        with self._continuing(names), _Operands(lambda x: read.setdefault(id(x), x)):
            call()
        for name, x, version in kept:
            stays = id(x) in _tensors(self._left[name]) and x._version == version
            if id(x) in read and (watching.varies(x) or not stays):
                layer = f"`{name}`" if name else "the module"
                refuse_change(f"An attribute of {layer} carries a tensor")
        self.forget_calls()

    @contextlib.contextmanager
    def _continuing(self, names: Sequence[str]) -> Iterator[None]:
        """Lets these layers start as the last call left them. Refuses counters."""
        first, left = self._first, self._left
        self._first = first | {name: left[name] for name in names}
        try:
            yield
        finally:
            self._first = first
        for name in names:
            before = _numbers(left[name])
            for (place, key), x in _numbers(self._left[name]).items():
                if x != before.get((place, key), x) and x == x:
                    refuse_change(f"`{f'{name}.{key}'.lstrip('.')}` changes")

    def forget_calls(self) -> None:
        """Drops the fake tensors that the last call left in attributes."""
        self._left = {}

    def _records(self) -> dict[str, _Record]:
        return {name: _record([vars(layer)]) for name, layer in self._layers.items()}


class _Operands(TorchFunctionMode):
    """Replaces each tensor `x` that PyTorch gets by `fn(x)`."""

    def __init__(self, fn: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._fn = fn

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: self._fn(x) if isinstance(x, Tensor) else x, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _record(containers: list[Any]) -> _Record:
    found: dict[int, tuple[Any, Any]] = {}
    for x in containers:  # It grows.
        if id(x) not in found:
            items = dict(x) if isinstance(x, dict) else list(x)
            found[id(x)] = x, items
            containers += filter(_is_container, _values(items))
    return list(found.values())


def _is_container(x: object) -> bool:
    return isinstance(x, dict | list | set) and type(x).__module__ in _PLAIN


def _values(items: Any) -> Any:
    return items.values() if isinstance(items, dict) else items


def _restore(record: _Record) -> None:
    for container, items in record:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(items)


def _tensors(record: _Record) -> dict[int, Tensor]:
    values = [x for _, items in record for x in _values(items)]
    values += [y for x in values if isinstance(x, tuple) for y in x]
    return {id(x): x for x in values if isinstance(x, Tensor)}


def _new_tensors(record: _Record, earlier: _Record) -> list[Tensor]:
    known = _tensors(earlier)
    return [x for key, x in _tensors(record).items() if key not in known]


def _numbers(record: _Record) -> dict[tuple[int, Any], float]:
    """Returns them by their container's id, and their key or index."""
    return {
        (id(container), key): x
        for container, items in record
        for key, x in (items.items() if isinstance(items, dict) else enumerate(items))
        if type(x) in (int, float)
    }


def refuse_change(what: str) -> None:
    raise watching.RefusedError(
        f"{what} from one call of the loss to the next. The loss is traced, so "
        "that would not happen at each step. Keep what changes in a buffer "
        "(see `register_buffer`), and draw random numbers with PyTorch."
    )


def _require_like(name: str, old: Tensor, new: Tensor | None) -> Tensor:
    if new is None or new.shape != old.shape:
        raise watching.RefusedError(
            f"The module assigns a value of another shape to `{name}`, but a weight "
            f"must keep its shape, {list(old.shape)}."
        )
    return new


def _require_usable(
    layers: Mapping[str, torch.nn.Module], weights: Mapping[str, Tensor]
) -> None:
    for name, x in weights.items():
        if torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise ValueError(
                f"`{name}` has no values yet. Call a lazy module on a batch first, and "
                "load one that is on the device `meta`."
            )
    # Hooks can be registered in public, but not listed.
    hooked = [k for k, x in weights.items() if x._backward_hooks]
    hooked += [k for k, x in weights.items() if x._post_accumulate_grad_hooks]
    hooked += [
        name or "the module"
        for name, layer in layers.items()
        if layer._backward_hooks or layer._backward_pre_hooks
    ]
    if hooked:
        raise ValueError(
            f"PyTorch has a hook on the gradient of {hooked[0]}, but tff_xla takes all "
            "gradients itself. Use a `torch.autograd.Function` or an optax "
            "transformation instead."
        )
    for name, layer in layers.items():
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(
                f"{name or 'The module'} is TorchScript. Pass the module that it was "
                "made from."
            )
