"""Compares the worker's result of a call with native's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_xla_bridge._src import arguments

Tensors = dict[str, np.ndarray]  # By path.


def compare(result: Any, on_native: Callable[[], Any], spec: Any) -> list[Warning]:
    """Returns a warning for a difference, and one for what cannot be compared."""
    call, ours = f"the call of {spec}"[:200], dict(_tensors(result, spec.result))
    try:
        theirs = dict(_tensors(on_native(), spec.result))
        if not (paths := _differing(ours, theirs)):
            return []
        random = _differing(
            dict(_tensors(on_native(), spec.result)), theirs, strict=True
        )
    except Exception as error:  # Native raises many kinds, and the result stands.
        return [RuntimeWarning(f"Native could not verify {call}: {error}")]
    if wrong := [path for path in paths if path not in random]:
        got, want = (_shown(own.get(wrong[0])) for own in (ours, theirs))
        text = (
            f"tff_xla and native disagree on {call}: {wrong[0]} is {got}, but {want} "
            f"on native. {len(wrong)} of {len(theirs)} tensors differ."
        )
    else:
        text = (
            f"Native could not verify {call}: two of its own runs disagree on "
            f"{paths[0]}, as they do on unseeded random numbers. Pass a seed."
        )
    return [RuntimeWarning(text)]


def _tensors(value: Any, spec: Any, path: str = "result") -> Iterator[Any]:
    if isinstance(spec, tff.TensorType):
        yield path, np.asarray(value)
    elif isinstance(spec, tff.SequenceType):
        for i, element in enumerate(value):
            for j, x in enumerate(tf.nest.flatten(element, expand_composites=True)):
                yield f"{path}, element {i}, tensor {j}", np.asarray(x)
    elif isinstance(spec, tff.StructType):
        fields = zip(
            arguments.fields_of(value, spec), tff.structure.iter_elements(spec)
        )
        for i, (child, (name, field)) in enumerate(fields):
            yield from _tensors(child, field, path + (f".{name}" if name else f"[{i}]"))
    elif not isinstance(spec, tff.FederatedType):
        return
    elif spec.all_equal:
        yield from _tensors(value, spec.member, path)
    else:
        for i, member in enumerate(value):
            yield from _tensors(member, spec.member, f"{path}[client {i}]")


def _differing(got: Tensors, want: Tensors, strict: bool = False) -> list[str]:
    return [
        path
        for path in {**want, **got}
        if path not in got
        or path not in want
        or not _agree(got[path], want[path], strict)
    ]


def _agree(got: np.ndarray, want: np.ndarray, strict: bool) -> bool:
    """Even `strict` allows for last bits, since native sums clients in any order."""
    if got.shape != want.shape or not tf.as_dtype(want.dtype).real_dtype.is_floating:
        return np.array_equal(got, want)
    epsilon = float(tf.experimental.numpy.finfo(want.real.dtype).eps)
    close = epsilon ** (0.75 if strict else 0.5)
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    largest = np.abs(want).max(initial=0, where=np.isfinite(want))
    return np.allclose(got, want, 0, close * largest + 8 * epsilon, equal_nan=True)


def _shown(tensor: np.ndarray | None) -> str:
    return "missing" if tensor is None else np.array2string(tensor, threshold=8)
