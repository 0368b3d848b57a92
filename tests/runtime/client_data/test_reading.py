"""How a call and `to_jax` classify a value at the clients, and where they differ."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import tff_xla
from tests import programs
from tests.programs import at_clients

pytestmark = pytest.mark.usefixtures("compiled")

PAIR = fl.to_type((np.float32, np.float32))
NAMED = fl.to_type({"x": np.float32, "y": np.float32})
WITH_EMPTY = fl.to_type({"x": np.float32, "y": ()})
WITH_SEQUENCE = fl.to_type({"x": np.float32, "y": fl.SequenceType(PAIR)})
A, B = np.array([1, 2], np.float32), np.array([3, 4], np.float32)
XS, YS = A[:, None], B[:, None]  # Two clients, with one element each.
SERIES = pd.Series({"p": 1, "q": 2}), pd.Series({"p": 3, "q": 4})
REFUSED = None

# The member type, the value, and each client's digits in a call and in `to_jax`.
CASES = {
    "a list": (PAIR, [(1, 3), (2, 4)], [13, 24], [13, 24]),
    "stacks": (PAIR, (A, jnp.asarray(B)), [13, 24], [13, 24]),
    "stacks in an undeclared list": (PAIR, [A, B], REFUSED, REFUSED),
    "a cohort and a stack": (PAIR, (tff_xla.Population(A), B), [13, 24], [13, 24]),
    "uneven stacks": (PAIR, (A, B[:1]), REFUSED, REFUSED),
    "a table": (NAMED, pd.DataFrame({"y": B, "x": A}), [13, 24], [13, 24]),
    "foreign stacks": (NAMED, {"x": pd.Series(A), "y": B}, [13, 24], [13, 24]),
    "labelled arrays in a tuple": (PAIR, SERIES, [13, 24], [13, 24]),
    "an empty field": (WITH_EMPTY, {"x": A, "y": ()}, [1, 2], [1, 2]),
    "a listed empty field": (WITH_EMPTY, {"x": A, "y": [(), ()]}, REFUSED, [1, 2]),
    "stacked sequences": (fl.SequenceType(PAIR), (XS, YS), [13, 24], [13, 24]),
    "the same in a list": (fl.SequenceType(PAIR), [XS, YS], REFUSED, [13, 24]),
    "the same in a field": (
        WITH_SEQUENCE,
        {"x": A, "y": (XS, YS)},
        REFUSED,
        [113, 224],
    ),
}


def digits(value, number=0.0):
    """Reads a client's numbers, in order, as the digits of one number."""
    for x in jax.tree.leaves(value):
        if hasattr(x, "reduce"):
            number = x.reduce(number, lambda n, element: digits(element, n))
        else:
            number = 10 * number + x
    return number


DIGITS = {t: programs.on_each(digits, t) for t, *_ in CASES.values()}


@pytest.mark.parametrize("traced", [False, True], ids=["call", "to_jax"])
@pytest.mark.parametrize("name", CASES)
def test_a_value_at_the_clients(name, traced):
    member, value, *wanted = CASES[name]
    run = tff_xla.to_jax(DIGITS[member]) if traced else DIGITS[member]
    if wanted[traced] is REFUSED:
        with pytest.raises(TypeError, match=r"^argument.*: expected"):
            run(value)
    else:
        assert list(run(value)) == wanted[traced]


def test_only_to_jax_takes_tracers():
    run = tff_xla.to_jax(DIGITS[PAIR])
    for value in (A, B), [(1.0, 3.0), (2.0, 4.0)]:
        assert jax.jit(run)(value).tolist() == [13, 24]
    same = fl.federated_computation(lambda x: x, at_clients(np.float32))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(same)(A)


def test_a_stacked_sequence_at_the_server():
    run = tff_xla.computation(digits, fl.SequenceType(PAIR))
    assert run((A, B)) == tff_xla.to_jax(run)((A, B)) == 1324
    with pytest.raises(TypeError, match="equally long"):
        run((A, B[:1]))


def test_keys_are_no_numbers():
    with pytest.raises(TypeError, match=r"^argument.*: expected"):
        tff_xla.to_jax(DIGITS[PAIR])((A, jax.random.split(jax.random.key(0))))
