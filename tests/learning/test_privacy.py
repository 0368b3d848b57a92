"""ε is that of what was released, however the aggregator is wrapped or driven."""

import dataclasses
import functools
import pickle

import dp_accounting
import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tff_xla
from tests.learning import by_hand
from tests.learning.by_hand import DELTA, sampled, tree, tree_of_regulars
from tff_xla import learning

CLIENTS = tff_xla.Population(np.ones((20, 1), np.float32))
SIZE = 400  # Of the weights, which move by the noise alone.
# What Poisson sampling of 5 in 20 draws from the seed 0, for weights that start at 0.
SIZES = [np.random.default_rng([0, n]).binomial(20, 0.25) for n in range(1, 7)]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def private(multiplier=1.0, norm=1.0, size=5):
    return learning.private_mean(multiplier, norm, cohort_size=size)


def ftrl(multiplier=2.0, population_size=20):
    return learning.private_ftrl(multiplier, 1.0, 5, population_size=population_size)


def process(aggregator, server=None, **state):
    def loss(w, x, state=None):
        return 0 * x * w.sum() if state is None else (x * w.sum(), {}, state)

    model = learning.Model(loss, np.zeros(SIZE, np.float32), CLIENTS, **state)
    server = server or optax.sgd(1.0)
    return learning.fed_sgd(model, server, batch_size=1, aggregator=aggregator)


@functools.cache
def made(make, *args):
    return process(make(*args))


def train(process, rounds=6, **options):
    options = {"cohort_size": 5, "delta": DELTA, "progress": False} | options
    return learning.train(process, CLIENTS, rounds=rounds, **options)


def assert_spent(state, events):
    assert state.epsilon(DELTA) == pytest.approx(by_hand.epsilon(events), rel=1e-6)


def assert_independent(a, b):
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.2


def wrapped(inner, *multiplier):
    return learning.Aggregator(
        lambda *args: inner.aggregate(*args), lambda x: inner.initialize(x), *multiplier
    )


def mapped(fn, *values):
    step = tff_xla.computation(lambda arguments: fn(*arguments))
    return fl.federated_map(step, fl.federated_zip(values))


def own_noise(state, updates, weights, keys):
    total = fl.federated_sum(
        mapped(lambda x: x / jnp.maximum(1, jnp.linalg.norm(x)), updates)
    )
    noised = mapped(
        lambda x, key: x + 3 * jax.random.normal(key, x.shape), total, keys.server
    )
    return state, noised, {}


def twice():
    """It gives both the same keys."""
    inner = private()

    def aggregate(state, *rest):
        (one, a, _), (other, b, _) = (inner.aggregate(own, *rest) for own in state)
        return fl.federated_zip((one, other)), mapped(jnp.subtract, a, b), {}

    return learning.Aggregator(aggregate, lambda x: (inner.initialize(x),) * 2)


@pytest.mark.parametrize(
    "make, multiplier",
    [
        (lambda: learning.clip(1.0, wrapped(learning.quantize(8, private()))), 1),
        (lambda: wrapped(learning.Aggregator(own_noise, noise_multiplier=3.0)), 3),
        (twice, 0.5**0.5),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (lambda: private()._replace(noise_multiplier=None), 1),
                (lambda: learning.zero_non_finite(wrapped(private(), 1.0)), 1),
                (
                    lambda: learning.Aggregator(own_noise)._replace(noise_multiplier=3),
                    3,
                ),
            ]
        ),
    ],
)
def test_no_wrapper_hides_an_aggregators_privacy(make, multiplier):
    hidden = process(make())
    assert hidden.settings["noise_multiplier"] == pytest.approx(multiplier)
    state, history = train(hidden)
    assert list(map(len, history.cohorts)) == SIZES != [5] * 6
    assert_spent(state, [sampled(multiplier, 0.25)] * 6)
    assert history[-1]["epsilon"] == state.epsilon(DELTA)
    assert np.std(state.params) > 0.4


@dataclasses.dataclass
class Own:
    """A process that passes some parts of each cohort on."""

    inner: learning.Process
    parts: tuple = (slice(None),)

    def initialize(self, seed):
        return {"inner": self.inner.initialize(seed)}

    def next(self, state, cohort):
        own = state["inner"]
        for part in self.parts:
            own, metrics = self.inner.next(own, cohort[part])
        return {"inner": own}, metrics


@pytest.mark.parametrize(
    "parts, rates",
    [([slice(None)], [0.25]), ([slice(1, None)], [1]), ([slice(None)] * 2, [0.25, 1])],
)
def test_a_process_of_ones_own_gets_credit_only_for_the_cohort_as_drawn(parts, rates):
    state, history = train(Own(made(private), parts), rounds=3)
    assert_spent(state["inner"], [sampled(1.0, rate) for rate in rates] * 3)
    assert history[-1]["epsilon"] == state["inner"].epsilon(DELTA)


def test_a_sampler_and_a_loop_of_ones_own_get_the_bound_without_sampling():
    own = made(private)
    state, _ = train(own, 2)
    state, history = train(
        own, 4, state=state, cohort_size=None, sampler=lambda *_: [0, 1]
    )
    events = [sampled(1.0, 0.25)] * 2 + [sampled(1.0)] * 2
    assert history[-1]["epsilon"] == pytest.approx(by_hand.epsilon(events))
    state, _ = own.next(pickle.loads(pickle.dumps(state)), CLIENTS[:5])
    assert_spent(state, [*events, sampled(1.0)])
    want = dp_accounting.pld.PLDAccountant().compose(sampled(1.0), 3)
    want.compose(events[0], 2)
    assert state.epsilon(DELTA, "pld") == pytest.approx(want.get_epsilon(DELTA), 1e-3)


def test_rounds_that_pass_by_next_are_charged_too():
    own = made(private)
    state, _ = train(own, 2)
    bare, *_ = own.round(*own.arguments(state, CLIENTS[:5]))
    assert_spent(bare, [sampled(1.0)] * 3)
    later, _ = train(made(private, 5.0), 4, state=bare)
    assert_spent(later, [sampled(1.0)] * 3 + [sampled(5.0, 0.25)])
    carried = own.initialize()._replace(ledger=bare.ledger)
    assert_spent(own.round(*own.arguments(carried, CLIENTS[:5]))[0], [sampled(1.0)] * 4)
    with pytest.raises(ValueError, match="Keep the `ledger`"):
        own.next(bare._replace(ledger=None), CLIENTS[:5])


def test_a_second_stage_that_calls_the_round_itself_has_noise_of_its_own():
    own = made(private)
    start, *rest = own.arguments(own.initialize(), CLIENTS[:5])
    first = own.round(start, *rest)[0].params
    assert_independent(
        first, own.round(start._replace(params=first), *rest)[0].params - first
    )


def test_epsilon_adds_up_over_changes_of_noise_cohort_norm_and_mechanism():
    first, _ = train(made(private), 3)
    second, history = train(made(private, 5.0, 3.0, 10), 4, state=first, cohort_size=10)
    events = [sampled(1.0, 0.25)] * 3 + [sampled(5.0, 0.5)]
    assert history[-1]["epsilon"] == pytest.approx(by_hand.epsilon(events))
    assert np.std(second.params - first.params) == pytest.approx(5 * 3 / 10, rel=0.15)
    third, _ = train(made(ftrl), 10, state=second)
    assert_spent(third, [*events, tree(2.0, 4), tree(2.0, 2)])


def test_a_resumed_run_has_one_delta_and_keeps_what_it_has_spent(tmp_path):
    train(made(private), 2, checkpoints=tmp_path, delta=1e-7)
    with pytest.raises(ValueError, match=r"noise_multiplier is 1, not 5.*changed="):
        train(made(private, 5.0), 4, checkpoints=tmp_path)
    changed = ["noise_multiplier", "round"]
    _, history = train(made(private, 5.0), 4, checkpoints=tmp_path, changed=changed)
    events = [sampled(1.0, 0.25)] * 2 + [sampled(5.0, 0.25)] * 2
    want = [by_hand.epsilon(events[:n]) for n in (1, 2, 3, 4)]
    assert [row["epsilon"] for row in history] == pytest.approx(want)
    assert_spent(
        learning.load_checkpoint(tmp_path, made(private).initialize())[1], events
    )


def test_ftrl_gets_credit_for_turns_only_in_the_passes_that_train_drew():
    own = made(ftrl)
    state, _ = train(own, 6)
    state, _ = own.next(state, CLIENTS[:5])
    assert_spent(state, [tree(2.0, 4), tree_of_regulars(2.0, 3)])
    state, _ = train(own, 9, state=state)
    events = [tree(2.0, 4), tree_of_regulars(2.0, 4), tree(2.0, 1)]
    assert_spent(state, events)
    shorter, _ = train(made(ftrl, 2.0, 10), 12, state=state)
    assert_spent(shorter, [*events, tree(2.0, 2), tree(2.0, 1)])


@pytest.mark.parametrize("make", [private, ftrl])
def test_a_second_stage_has_noise_and_cohorts_of_its_own(make):
    own = made(make)
    first, history = train(own, 4)
    for start in (
        own.initialize()._replace(params=first.params, ledger=first.ledger),
        first._replace(round=jnp.int32(0)),
        own.initialize()._replace(ledger=first.ledger),
    ):
        second, again = train(own, 4, state=start)
        assert_independent(first.params, second.params - start.params)
        assert again.cohorts != history.cohorts
        assert_spent(
            second, [tree(2.0, 4)] * 2 if make is ftrl else [sampled(1.0, 0.25)] * 8
        )


def around(change, initialize=None):
    """Wraps a private aggregator, with a `change(inner, state, updates, *rest)`."""
    inner = private()
    aggregate = functools.partial(change, inner.aggregate)
    return learning.Aggregator(aggregate, initialize or inner.initialize)


def with_the_plain_mean(inner, state, updates, *rest):
    state, noised, metrics = inner(state, updates, *rest)
    return state, mapped(jnp.add, noised, fl.federated_mean(updates)), metrics


def divided_by_the_count(inner, *args):
    state, noised, metrics = inner(*args)
    count = fl.federated_sum(fl.federated_value(1.0, fl.CLIENTS))
    return state, mapped(jnp.divide, noised, count), metrics


def centred(inner, state, updates, *rest):
    mean = fl.federated_broadcast(fl.federated_mean(updates))
    return inner(state, mapped(jnp.subtract, updates, mean), *rest)


def in_a_computation(inner, state, updates, weights, keys):
    @fl.federated_computation(updates.type_signature)
    def stacked(updates):
        return mapped(lambda x: x[0], tff_xla.federated_stack(updates))

    return inner(state, updates, weights, keys)[0], stacked(updates), {}


def with_a_new_state(inner, state, *rest):
    first = tff_xla.computation(lambda: private().initialize(None))
    return state, *inner(fl.federated_eval(first, fl.SERVER), *rest)[1:]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: process(wrapped(private()), state=0.0), "model's state"),
        (
            lambda: process(learning.adaptive_clip(1.0, wrapped(private()))),
            "without noise",
        ),
        (lambda: process(around(with_the_plain_mean)), "without noise"),
        (lambda: process(around(divided_by_the_count)), "without noise"),
        (lambda: process(around(centred)), "without noise"),
        (lambda: process(around(in_a_computation)), "without noise"),
        (
            lambda: process(around(with_a_new_state, lambda _: None)),
            "keep that one's state",
        ),
        (
            lambda: process(around(lambda _, *x: learning.mean().aggregate(*x))),
            "noise 0 times",
        ),
        (lambda: process(around(lambda f, s, *x: (s, *f(s, *x)[1:]))), "does not show"),
        (
            lambda: process(around(lambda f, *x: f(*x), private(9.0).initialize)),
            "does not show",
        ),
        (lambda: process(private(), optax.polyak_sgd()), "reads the loss"),
        (lambda: made(private, 5.0, 3.0, 10), "is 10, but that of `train` is 5"),
        (lambda: process(learning.mean()), "`delta` is for"),
    ],
)
def test_what_would_avoid_the_noise_or_the_ledger_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        train(make(), rounds=1)


@pytest.mark.parametrize(
    "kept, number",
    [
        (lambda old, new: old._replace(params=(old.params + new.params) / 2), 1),
        (lambda old, new: new if old.round < 2 else old, 3),
    ],
)
def test_a_process_may_not_leave_a_round_out_of_the_ledger(kept, number):
    class Forgetting(Own):
        def next(self, state, cohort):
            new, metrics = super().next(state, cohort)
            return {"inner": kept(state["inner"], new["inner"])}, metrics

    with pytest.raises(ValueError, match=f"Round {number} has added nothing"):
        train(Forgetting(made(private)))


def test_private_and_plain_states_are_not_mixed_up():
    plain = made(learning.mean)
    with pytest.raises(ValueError, match="no record of noise"):
        plain.initialize().epsilon(DELTA)
    for one, other in (plain, made(private)), (made(private), plain):
        with pytest.raises(ValueError, match=r"private aggregator.* To start from its"):
            other.next(one.next(one.initialize(), CLIENTS)[0], CLIENTS)
    carried = plain.initialize()._replace(ledger=train(made(private))[0].ledger)
    assert plain.next(carried, CLIENTS)[0].epsilon(DELTA) == np.inf


def test_an_aggregator_that_was_not_called_is_called_if_it_needs_nothing():
    assert process(learning.mean).settings["noise_multiplier"] is None
    for wrong in learning.clip, learning.Aggregator, "median":
        with pytest.raises(TypeError, match="`aggregator` must be an aggregator"):
            process(wrong)
