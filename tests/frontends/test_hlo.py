import federated_language as fl
import jax
import numpy as np
import pytest
from federated_language.proto import computation_pb2

from tff_xla._src.frontends import hlo

VECTOR, SCALAR = fl.TensorType(np.float32, [2]), fl.TensorType(np.float32)
X, Y = np.float32([1, 2]), np.float32(3)


def computation(module):
    """Binds the flat values in the reverse of the module's order, on both sides."""
    pair = fl.StructType([SCALAR, VECTOR])
    proto = computation_pb2.Computation(type=fl.FunctionType(pair, pair).to_proto())
    proto.xla.hlo_module.value = module
    for binding in (proto.xla.parameter, proto.xla.result):
        for index in (1, 0):
            binding.struct.element.add().tensor.index = index
    return proto


@pytest.fixture(scope="module")
def module():
    lowered = jax.jit(lambda x, y: (x * y, x.sum() - y)).lower(X, Y)
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


@pytest.fixture(scope="module")
def comp(module):
    return hlo.from_proto(computation(module))


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit, jax.disable_jit()])
def test_call(comp, transform):
    difference, product = transform(comp.function)([Y, X])
    assert (difference, product.tolist()) == (0, [3, 6])


def test_vmap(comp):
    difference, product = jax.vmap(lambda y: comp.function([y, X]))(X)
    assert (difference.tolist(), product.tolist()) == ([2, 1], [[1, 2], [2, 4]])


def test_a_corrupt_module():
    with pytest.raises(ValueError, match="corrupt"):
        hlo.from_proto(computation(b"\xff"))


@pytest.mark.parametrize("side", ["parameter", "result"])
@pytest.mark.parametrize("indices", [(0, 1), (1, 1), (1, 2), (-1, 0), (1,)])
def test_bindings_that_do_not_fit_the_module(module, side, indices):
    proto = computation(module)
    binding = getattr(proto.xla, side).struct
    del binding.element[:]
    for index in indices:
        binding.element.add().tensor.index = index
    with pytest.raises(ValueError, match="corrupt"):
        hlo.from_proto(proto)
