"""Runs a function of tensors under `torch.export`."""

import builtins
import contextlib
import dataclasses
import gc
import hashlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import sympy
import torch

# Its setting `backed_size_oblivious` has no public name.
from torch.fx.experimental import _config
from torch.nn.modules import transformer

from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.torch import custom_gradients, graphs, tensors, watching


@dataclasses.dataclass(frozen=True)
class Argument:
    """What the code sees of a tensor."""

    dtype: np.dtype
    varying: tuple[int, ...] = ()  # The axes whose sizes differ between calls.
    requires_grad: bool = False


class Trace:
    """Exports `fn` for these shapes, and for as many others as its code allows.

    Attributes:
        program: The export, with the ops as the code called them.
        types: Those of the arguments, with a symbol for each axis that varies.
        tree: The structure of the result.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        arguments: Sequence[Argument],
        shapes: Sequence[Sequence[int]],
    ) -> None:
        class Whole(torch.nn.Module):
            def forward(_, args: list[torch.Tensor]) -> list[Any]:
                return self._run(fn, args)

        def export(varying: list[dict[int, Any]]) -> torch.export.ExportedProgram:
            examples = list(map(_example, arguments, shapes))
            with settings():
                return torch.export.export(
                    Whole(), (examples,), dynamic_shapes=(varying,)
                )

        auto = torch.export.Dim.AUTO
        try:
            self.program = export([dict.fromkeys(x.varying, auto) for x in arguments])
        except TypeError:  # A symbol is no `int`, as `np.log(len(x))` would need.
            self.program = export([{} for _ in arguments])

    def guards(self) -> list[sympy.Basic]:
        """Returns what the trace, and any work on it so far, assumed of the sizes."""
        asserted = self._environment.deferred_runtime_asserts.values()
        found = [*self._environment.guards, *(x for each in asserted for x in each)]
        return list(dict.fromkeys([*self._least, *(x.expr for x in found)]))

    def digest(self) -> bytes:
        """Returns a hash that is equal for traces that compute the same."""
        parts = graphs.outline(self.program), self.types, self.guards(), self.tree
        digest = hashlib.sha256(repr(parts).encode())
        for constant in graphs.constants(self.program).values():
            digest.update(constant.tobytes())
        return digest.digest()

    def _run(self, fn: Callable[..., PyTree], args: list[Any]) -> list[Any]:
        self.types = graphs.type_of(args)
        # The sizes' symbols and guards are in a `ShapeEnv`, which has no public way in.
        self._environment = torch._guards.detect_fake_mode(args).shape_env
        ranges = self._environment.var_to_range.items()
        self._least = [size >= span.lower for size, span in ranges if span.lower > 1]
        watcher, before = watching.Watcher(args, self._environment), _random_state()
        apply = classmethod(custom_gradients.apply)
        with (
            mock.patch.object(builtins, "len", _length),
            mock.patch.object(custom_gradients.BASE, "apply", apply),
            mock.patch.object(transformer, "_detect_is_causal_mask", _is_said_causal),
            mock.patch.object(torch, "manual_seed", watching.refuse_seed),
            mock.patch.object(torch.random, "manual_seed", watching.refuse_seed),
            watcher,
        ):
            result = fn(*args)
        if _random_state() != before:
            raise watching.RefusedError(
                "The loss or the module draws from `random` or `numpy.random`. It is "
                "traced, so each step would get the same numbers. Draw them with "
                "PyTorch, as in `torch.rand(())`."
            )
        outputs, self.tree = jax.tree.flatten(watcher.finish(result))
        return outputs


@contextlib.contextmanager
def settings() -> Iterator[None]:
    """By default, an export assumes that no varying size is 1, and keeps no guard."""
    with (
        _config.patch(backed_size_oblivious=True),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
        contextlib.ExitStack() as stack,
    ):
        if gc.isenabled():  # It would take a tenth of the time, and find little.
            gc.disable()
            stack.callback(gc.enable)
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Its own use.
        yield


def _example(argument: Argument, shape: Sequence[int]) -> torch.Tensor:
    example = torch.empty(shape, dtype=tensors.torch_dtype(argument.dtype))
    return example.requires_grad_(argument.requires_grad)


def _length(x: Any, builtin: Callable[[Any], int] = len, /) -> Any:
    """Python's `len` returns a true `int`, so the trace would hold for one size only.

    The export replaces `max` and `min` for the same while.
    """
    is_tensor = torch.Tensor in type(x).__mro__  # `isinstance` would be much slower.
    return x.shape[0] if is_tensor and x.ndim else builtin(x)


def _is_said_causal(mask: object, is_causal: bool | None, size: object) -> bool:
    """`nn.TransformerEncoder` would read the mask's values, only to choose a kernel."""
    return is_causal is True


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
