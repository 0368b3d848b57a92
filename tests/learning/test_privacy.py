"""A private aggregator gets Poisson sampling and its cohort size, however wrapped."""

from concurrent import futures

import numpy as np
import optax
import pytest

from tff_xla import learning

ROWS = np.ones((4, 1), np.float32)
CLIENTS = [ROWS] * 20
# What Poisson sampling of 5 in 20 draws from the seed 0.
SIZES = [np.random.default_rng([0, n]).binomial(20, 0.25) for n in range(1, 7)]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def private():
    return learning.private_mean(1.0, 1.0, cohort_size=5)


def process(aggregator, **state):
    def loss(w, x, state=None):
        return x @ w if state is None else (x @ w, {}, state)

    model = learning.Model(loss, np.zeros(1, np.float32), ROWS, **state)
    return learning.fed_sgd(model, optax.sgd(1.0), batch_size=4, aggregator=aggregator)


def sizes(process, rounds=6, cohort_size=5, **options):
    _, history = learning.train(
        process,
        CLIENTS,
        rounds=rounds,
        cohort_size=cohort_size,
        progress=False,
        **options,
    )
    return [row["examples"] // 4 for row in history]


def wrapped(inner):
    return learning.Aggregator(lambda *args: inner.aggregate(*args), inner.initialize)


class Own:
    """Counts clients, and runs no round: `arguments` is the last step before one."""

    def __init__(self, inner, private_from=0, cut=slice(None)):
        self.inner, self.private_from, self.cut = inner, private_from, cut

    def initialize(self, seed):
        return 0

    def next(self, state, cohort):
        if state >= self.private_from:
            self.inner.arguments(START, cohort[self.cut])
        return state + 1, {"examples": 4 * len(cohort)}


START = learning.State(*[None] * 8)


@pytest.fixture(scope="module")
def inner():
    return process(private())


@pytest.mark.slow
def test_a_wrapped_aggregator_in_a_wrapped_process_trains_as_the_bare_one(inner):
    hidden = process(wrapped(private()))

    class Delegating:
        initialize, next = hidden.initialize, hidden.next

    assert sizes(Delegating()) == SIZES != [5] * 6
    assert hidden.settings == inner.settings


@pytest.mark.slow
def test_any_wrapper_of_an_aggregator_is_seen_through():
    def twice(state, updates, weights, keys):
        one, other = keys.split()
        private().aggregate(state, updates, weights, one)
        return private().aggregate(state, updates, weights, other)

    ones_own = learning.Aggregator(learning.mean().aggregate, noise_multiplier=3.0)
    for aggregator, multiplier in [
        (learning.clip(1.0, wrapped(learning.quantize(8, private()))), 1),
        (private()._replace(noise_multiplier=None), 1),
        (learning.Aggregator(twice, lambda _: np.float32(1)), 0.5**0.5),
        (wrapped(ones_own), 3),
        (wrapped(learning.mean()), None),
    ]:
        found = process(aggregator).settings["noise_multiplier"]
        assert found == pytest.approx(multiplier)


def test_a_process_is_sampled_so_from_its_first_private_round(inner):
    assert sizes(Own(inner)) == SIZES
    assert sizes(Own(inner, private_from=2)) == [5, 5, *SIZES[2:]]
    assert sizes(Own(inner, private_from=9)) == [5] * 6


def test_a_process_that_only_has_the_aggregator_is_sampled_so():
    class Bare(Own):
        def initialize(self, seed):
            return int(private().initialize(None))

    assert sizes(Bare(None, private_from=99)) == SIZES


def test_a_wrapper_that_cuts_the_cohort_is_warned_of(inner):
    with pytest.warns(UserWarning, match=f"drew {SIZES[0]} clients, but .* 1, so"):
        sizes(Own(inner, cut=slice(1)))


def test_another_cohort_size_is_warned_of_once_with_both_numbers(inner):
    for size, seen in (6, 6), (None, 20):
        with pytest.warns(UserWarning, match=f"is 5, but cohorts have {seen} ") as log:
            sizes(Own(inner), cohort_size=size)
        assert len(log) == 1


def test_a_loop_of_ones_own_is_warned_when_chance_cannot_explain_its_cohorts():
    own = process(private())
    for size in np.random.default_rng(0).binomial(20, 0.25, 300):
        own.arguments(START, CLIENTS[:size])
    own = process(private())
    with pytest.warns(UserWarning, match="is 5, but cohorts have 10 ") as log:
        for _ in range(20):
            own.arguments(START, CLIENTS[:10])
    assert len(log) == 1


def test_a_wrapper_that_train_cannot_hear_is_warned_of():
    class Threaded(Own):
        def next(self, state, cohort):
            with futures.ThreadPoolExecutor() as executor:
                return executor.submit(super().next, state, cohort).result()

    with pytest.warns(UserWarning, match="all have 5 clients.*Poisson") as log:
        sizes(Threaded(process(private())), rounds=12)
    assert len(log) == 1
    everyone = process(private())
    for _ in range(12):
        everyone.arguments(START, CLIENTS[:5])


def test_what_would_leak_through_a_wrapper_is_warned_of():
    with pytest.warns(UserWarning, match="model's state"):
        process(wrapped(private()), state=np.zeros(1, np.float32))
    with pytest.warns(UserWarning, match="learns its norm without noise"):
        process(learning.adaptive_clip(1.0, wrapped(private())))


def test_a_run_resumes_with_the_sampling_that_it_had(inner, tmp_path):
    sizes(Own(inner, private_from=1), rounds=3, checkpoints=tmp_path)
    assert sizes(Own(inner, private_from=9), checkpoints=tmp_path) == [5, *SIZES[1:]]


def test_resuming_rounds_of_a_fixed_size_in_private_is_warned_of(inner, tmp_path):
    sizes(Own(inner, private_from=9), rounds=3, checkpoints=tmp_path)
    with pytest.warns(UserWarning, match="cohorts of a fixed size"):
        assert sizes(Own(inner), checkpoints=tmp_path) == [5, 5, 5, *SIZES[3:]]


@pytest.mark.slow
def test_an_aggregator_that_was_not_called_is_called_if_it_needs_nothing():
    outlier = [ROWS, ROWS, 100 * ROWS]
    median = process(learning.zero_non_finite(learning.median))
    assert median.next(median.initialize(), outlier)[0].params == -1
    assert process(learning.mean).settings["noise_multiplier"] is None
    for wrong in learning.clip, learning.Aggregator, "median":
        with pytest.raises(TypeError, match="`aggregator` must be an aggregator"):
            process(wrong)
