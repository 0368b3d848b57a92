"""Runs a call in a given context, and compares results with native's."""

import collections.abc

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff


def run(context, fn, *args):
    with tff.framework.get_context_stack().install(context):
        return fn(*args)


def assert_same(got, want, tolerance=0.0):
    """Requires the same containers, dtypes and shapes, and close values."""
    if isinstance(want, tf.data.Dataset):
        assert isinstance(got, tf.data.Dataset)
        tf.nest.assert_same_structure(got.element_spec, want.element_spec)
        got, want = list(got.as_numpy_iterator()), list(want.as_numpy_iterator())
    assert type(got) is type(want)
    if attrs.has(type(want)):
        got, want = (attrs.asdict(x, recurse=False) for x in (got, want))
    if isinstance(want, collections.abc.Mapping):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, (list, tuple)):
        assert len(got) == len(want)
        for own, other in zip(got, want):
            assert_same(own, other, tolerance)
    elif isinstance(want, bytes):
        assert got == want
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if tolerance and want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def agree(context, native, fn, *args, tolerance=0.0):
    """Returns the result in `context`, once it has matched native's."""
    got = run(context, fn, *args)
    assert_same(got, run(native, fn, *args), tolerance)
    return got


def at_clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


def on_clients(fn, member):
    local_comp = tff.tensorflow.computation(fn, member)
    return tff.federated_computation(
        lambda x: tff.federated_map(local_comp, x), at_clients(member)
    )


def sequence_of(dataset):
    return tff.SequenceType(tff.types.tensorflow_to_type(dataset.element_spec))


def identity(type_spec):
    return tff.federated_computation(lambda x: x, type_spec)


def echo_of(dataset):
    """Returns the computation that gives back the clients' datasets."""
    element = tff.types.tensorflow_to_type(dataset.element_spec)
    return identity(at_clients(tff.SequenceType(element)))
