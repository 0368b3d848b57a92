"""Sees each call of PyTorch during an export, and keeps what the export would lose.

A graph knows `detach`, but neither `no_grad` nor `.data`, so these become `detach`.
What a graph cannot hold is refused here, where the user's line is still on the stack.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from tff_xla._src.base import tracebacks
from tff_xla._src.frontends.torch.substitutes import SUBSTITUTES

_READS_VALUES = (
    "`{}` makes a Python value or a shape of a tensor's values, which are unknown when "
    "the model is compiled. Keep it a tensor of a fixed shape: return metrics without "
    "`.item()`, use `torch.where` for a branch, and multiply by a mask instead of "
    "indexing with it."
)
_NO_GRADIENT = "The loss uses `{}`, but tff_xla takes all gradients itself. "
_REFUSED: dict[Any, str] = {
    **dict.fromkeys([Tensor.numpy, Tensor.__array__], _READS_VALUES),
    **dict.fromkeys(
        [Tensor.backward, torch.autograd.backward, torch.autograd.grad],
        _NO_GRADIENT + "Return the loss, or write a step of your own with `jax.grad`.",
    ),
    Tensor.register_hook: _NO_GRADIENT + "Use a `torch.autograd.Function` instead.",
}
_VIEWS = {getattr(Tensor, x).__get__ for x in ("T", "mT", "H", "mH", "real", "imag")}
_IN_PLACE = re.compile(r"[a-z]\w*_|__setitem__|__i(?!n|ter)[a-z]+__")
_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.requires_grad_}

# Attributes that fake tensors get here.
_TRACE = "tff_xla_trace"  # The export whose arguments or random draws it depends on.
_SOURCE = "tff_xla_source"  # What it was detached from. They share their memory.


class RefusedError(ValueError):
    """The code does something that a graph cannot hold."""


def varies(x: Tensor) -> bool:
    """Tells whether a fake tensor depends on the arguments or on a random draw."""
    return hasattr(x, _TRACE)


def is_real(x: object) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter)


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Tensor)]


class Watcher(TorchFunctionMode):
    """Watches the code of one export, whose fake arguments are `args`."""

    def __init__(self, args: Sequence[Tensor], environment: Any) -> None:
        super().__init__()
        self._args, self._environment, self._mark = args, environment, object()
        self._trained = {id(x) for x in args if x.requires_grad}
        # By id, each tensor that got other `.data`, and what now stands for it.
        self._rebound: dict[int, tuple[Tensor, Tensor]] = {}
        for x in args:
            setattr(x, _TRACE, self._mark)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if func in _REFUSED:
            refuse(_REFUSED[func].format(name))
        if name == "_set_grad_enabled":
            return _set_grad_enabled(*args)
        if func == Tensor.data.__set__:
            return self._rebind(args[0], args[1])
        if func == Tensor.data.__get__:
            func = Tensor.detach
        elif func in _QUESTIONS or (
            name[2:-2] in ("get", "set") and func not in _VIEWS
        ):
            return func(*args, **(kwargs or {}))
        if name == "detach_":
            self._rebound[id(args[0])] = args[0], self._operand(args[0]).detach()
            return args[0]
        if args and _IN_PLACE.fullmatch(name):
            _require_fake(getattr(args[0], _SOURCE, args[0]))
        leaves, tree = jax.tree.flatten((args, kwargs or {}))
        if any(isinstance(x, torch.Generator) for x in leaves):
            refuse_seed()
        operands = [self._operand(x) if isinstance(x, Tensor) else x for x in leaves]
        before = self._unknowns()
        try:
            result = self._call(func, *jax.tree.unflatten(tree, operands))
        except GuardOnDataDependentSymNode:
            before = -1
        if self._unknowns() != before:
            refuse(_READS_VALUES.format(name.strip("_")))
        self._pass_mark(name, operands, result)
        # An op that works in place or changes nothing returns the tensor that it got.
        pairs = zip(leaves, operands, strict=True)
        return next((x for x, y in pairs if y is result), result)

    def finish(self, result: Any) -> Any:
        """Returns the code's result, and writes the arguments that got new `.data`."""
        result = jax.tree.map(lambda x: self._rebound.get(id(x), (x, x))[1], result)
        for x in self._args:
            if id(x) in self._rebound:
                x.detach().copy_(self._rebound[id(x)][1])
        return result

    def _pass_mark(self, name: str, operands: list[Any], result: Any) -> None:
        read = operands[:1] if name in ("to", "type_as") else operands
        if _draws(name) or any(map(varies, tensors_in(read))):
            written = tensors_in(operands[:1]) if _IN_PLACE.fullmatch(name) else []
            written += tensors_in([x._base for x in written])  # What it is a view of.
            for y in _results(result) + written:
                if not is_real(y):
                    setattr(y, _TRACE, self._mark)

    def _unknowns(self) -> int:
        """Counts the symbols that stand for tensors' values."""
        found = self._environment
        return found.unbacked_symint_counter + found.unbacked_symfloat_counter

    def _operand(self, x: Tensor) -> Tensor:
        if getattr(x, _TRACE, self._mark) is not self._mark:
            refuse(
                "The code uses a tensor that it kept from an earlier call. Only "
                "buffers carry values from one step to the next: see `register_buffer`."
            )
        now = self._rebound.get(id(x), (x, x))[1]
        if id(x) in self._trained and not x.requires_grad:
            return _detached(now)
        return (
            _detached(now) if x.requires_grad and not torch.is_grad_enabled() else now
        )

    def _rebind(self, x: Tensor, value: Tensor) -> None:
        old, new = self._rebound.get(id(x), (x, x))[1], self._operand(value)
        if not varies(x) or (old.shape, old.dtype) != (
            new.shape,
            new.dtype,
        ):
            refuse(
                "`.data` can be set only on a weight or on what is computed from one, "
                "and only to a tensor of the same shape and dtype."
            )
        new = _with_gradient_of(old, new) if x.requires_grad else new.detach().clone()
        setattr(new, _TRACE, self._mark)
        self._rebound[id(x)] = x, new

    def _call(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """A write to a detached tensor changes its source's value, not its gradient."""
        if func in (Tensor.detach, torch.detach):
            return _detached(*args, *kwargs.values())
        aliases = [
            (x, x._version, source, source.clone())
            for x in tensors_in((args, kwargs))
            if (source := getattr(x, _SOURCE, None)) is not None
        ]
        result = NotImplemented
        if func in SUBSTITUTES:
            result = SUBSTITUTES[func](*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        for x, version, source, old in aliases:
            if x._version != version:
                _keep_gradient(x, source, old)
            for y in _results(result):
                if y.untyped_storage() is x.untyped_storage():
                    setattr(y, _SOURCE, source)
        return result


def refuse(message: str) -> None:
    raise RefusedError(message + tracebacks.current_line())


def refuse_seed(*_: object) -> None:
    refuse(
        "The code seeds PyTorch or uses a `Generator`, but all draws come from the "
        "round's seed. Leave that out, and keep numbers that must not change in a "
        "buffer."
    )


@functools.cache
def _draws(name: str) -> bool:
    op: Any = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") else ()
    seeded = torch.Tag.nondeterministic_seeded
    return any(seeded in getattr(op, overload).tags for overload in overloads)


def _require_fake(written: object) -> None:
    """The export would carry out a write to a real tensor, once."""
    if is_real(written):
        refuse(
            "The code changes a tensor in place that is no weight of the module. Make "
            "it one with `register_buffer`, or put another module in evaluation mode."
        )


def _results(result: Any) -> list[Tensor]:
    """PyTorch's named tuples are no pytrees to JAX."""
    return tensors_in(list(result) if isinstance(result, tuple) else result)


def _detached(x: Tensor) -> Tensor:
    y = x.detach()
    setattr(y, _SOURCE, getattr(x, _SOURCE, x))
    if varies(x):
        setattr(y, _TRACE, getattr(x, _TRACE))
    return y


def _with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    before = torch.is_grad_enabled()
    _set_grad_enabled(True)  # So that the result says that it `requires_grad`.
    result = new.detach() + torch.where(old.isfinite(), old - old.detach(), 0)
    _set_grad_enabled(before)
    return result


def _set_grad_enabled(mode: bool) -> None:
    """Keeps it from the export, whose time grows with the square of such calls."""
    with torch._C.DisableTorchFunction():  # There is no public way around a mode.
        torch.set_grad_enabled(mode)


def _keep_gradient(written: Tensor, source: Tensor, old: Tensor) -> None:
    if written.grad_fn is not None:
        refuse(
            "The code adds something with a gradient, in place, to a detached tensor "
            "that shares its memory with another. Write `.detach().clone()`."
        )
    if source.requires_grad:
        source.detach().copy_(_with_gradient_of(old, source))
