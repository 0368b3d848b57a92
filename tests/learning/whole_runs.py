"""Draws whole runs, and follows each with a plain loop and with `dp_accounting`.

`python -m tests.learning.whole_runs 500` checks that many. The loop cannot know the
noise, so it takes what a private round leaves over for noise. That must have the right
scale, and must not resemble the noise of any other round.
"""

import copy
import dataclasses
import functools
import math
import pathlib
import pickle
import random
import sys
import tempfile

import numpy as np
import optax
import pytest

import tff_xla
from tests.learning import by_hand
from tff_xla import learning

WIDTH, TOTAL, MU, MOMENTUM, NORM = 400, 8, 0.3, 0.5, 2.0
_RNG = np.random.default_rng(0)
START = _RNG.normal(size=WIDTH).astype("f")
DATA = {
    f"c{i}": _RNG.normal(size=(size, WIDTH)).astype("f")
    for i, size in enumerate([3, 1, 4, 0, 2, 4, 3, 1])
}
CLIENTS = tff_xla.Population(DATA)
PLAIN = ["mean", "clip", "wrapped clip"]
PRIVATE = ["private", "wrapped private", "clip, private", "ftrl", "wrapped ftrl"]


@dataclasses.dataclass(frozen=True)
class Settings:
    algorithm: str
    aggregator: str
    rate: float
    noise: float
    size: int
    sampler: bool
    dropout: float
    delta: float

    def process(self):
        own = (self.noise, self.size) if self.aggregator in PRIVATE else (None, None)
        return _process(self.algorithm, self.aggregator, *own).with_values(
            rate=self.rate
        )

    def options(self):
        options = {"dropout": self.dropout, "progress": False}
        options |= {"sampler": _sampler} if self.sampler else {"cohort_size": self.size}
        return options | ({"delta": self.delta} if self.aggregator in PRIVATE else {})


def _sampler(number, rng):
    return ["c0", *rng.choice([*DATA][1:], 1 + number % 3, replace=False)]


@functools.cache
def _process(algorithm, name, noise, size):
    if "ftrl" in name:
        aggregator = learning.private_ftrl(noise, NORM, size, population_size=TOTAL)
    else:
        aggregator = (
            learning.private_mean(noise, NORM, size) if noise else learning.mean()
        )
    if "clip" in name:
        aggregator = learning.clip(NORM / 2, aggregator)
    if "wrapped" in name:
        inner = learning.zero_non_finite(aggregator)
        aggregator = learning.Aggregator(
            lambda *args: inner.aggregate(*args), lambda x: inner.initialize(x)
        )
    model = learning.Model(lambda w, x: ((w - x) ** 2).sum(-1) / 2, START, DATA["c0"])
    options = {"batch_size": 2, "aggregator": aggregator, "values": {"rate": 0.1}}
    if algorithm == "fed_sgd":
        return learning.fed_sgd(
            model, lambda rate: optax.sgd(rate, MOMENTUM), **options
        )
    options |= {"fed_prox": {"mu": MU}, "scaffold": {"population_size": TOTAL}}.get(
        algorithm, {}
    )
    optimizers = lambda rate: optax.sgd(rate), optax.sgd(1.0, MOMENTUM)
    return getattr(learning, algorithm)(model, *optimizers, shuffle=False, **options)


class Loop:
    """The same training in NumPy."""

    def __init__(self):
        self.weights, self.momentum, self.variate = START.astype(float), 0.0, 0.0
        self.variates = dict.fromkeys(DATA, 0.0)
        self.events, self.noises, self.by_round = [], [], []
        self.tree, self.tree_settings = [], None  # The cohorts of DP-FTRL's pass.

    def _update(self, settings, client):
        x, w, gradients = DATA[client], self.weights, []
        if settings.algorithm == "fed_sgd":
            return w - x.mean(0)
        for batch in np.array_split(x, range(2, len(x), 2)):
            gradients.append(step := w - batch.mean(0))
            if settings.algorithm == "fed_prox":
                step = step + MU * (w - self.weights)
            if settings.algorithm == "scaffold":
                step = step + self.variate - self.variates[client]
            w = w - settings.rate * step
        self.variates[client] = np.mean(gradients, 0)
        return self.weights - w

    def follow(self, settings, cohort, params, is_drawn):
        """Runs a round, after which the weights must be `params`."""
        name, present = settings.aggregator, [i for i in cohort if len(DATA[i])]
        updates = np.reshape([self._update(settings, i) for i in present], (-1, WIDTH))
        self.variate = sum(self.variates.values()) / TOTAL
        norm = NORM / 2 if "clip" in name else NORM if name in PRIVATE else math.inf
        updates *= np.minimum(1, norm / np.linalg.norm(updates, axis=1))[:, None]
        sizes = np.array([len(DATA[i]) for i in present])
        mean = sizes @ updates / max(sizes.sum(), 1)
        rate = settings.rate if settings.algorithm == "fed_sgd" else 1
        if name in PRIVATE:
            mean = (self.weights - params) / rate - MOMENTUM * self.momentum
            noise = (mean * settings.size - updates.sum(0)) / (settings.noise * NORM)
            self._release(settings, cohort, noise, is_drawn)
        self.momentum = MOMENTUM * self.momentum + mean
        self.weights = self.weights - rate * self.momentum
        np.testing.assert_allclose(params, self.weights, atol=2e-5)
        self.by_round.append(copy.copy(self.events))

    def _release(self, settings, cohort, noise, is_drawn):
        z, period = settings.noise, TOTAL // settings.size
        if "ftrl" not in settings.aggregator:
            self.events.append(
                by_hand.sampled(z, settings.size / TOTAL if is_drawn else 1)
            )
        else:
            if len(self.tree) == period or self.tree_settings != (z, period):
                self.tree, self.tree_settings = [], (z, period)
                self.events.append(None)
            # A node's noise is what this round added, and what it took back.
            place = len(self.tree) + 1
            covered = (place & -place).bit_length() - 1
            noise = noise + sum(self.tree[place - 2**k - 1][2] for k in range(covered))
            self.tree.append((cohort, is_drawn, noise))
            ids, in_turns = (
                sum((x[0] for x in self.tree), ()),
                all(x[1] for x in self.tree),
            )
            assert not in_turns or len(set(ids)) == len(ids)
            self.events[-1] = (by_hand.tree if in_turns else by_hand.tree_of_regulars)(
                z, place
            )
        assert 0.8 < np.sqrt(np.mean(noise**2)) < 1.2
        assert all(abs(noise @ other) < 0.3 * WIDTH for other in self.noises)
        self.noises.append(noise)


def _drawn(draw, **fixed):
    options = {
        "rate": [0.1, 0.25],
        "noise": [0.01, 1.3],  # With little noise, any error in the sum shows.
        "size": [2, 4],
        "sampler": [False, False, True],
        "dropout": [0.0, 0.3],
        "delta": [1e-5, 1e-3],
    }
    return Settings(**{k: draw.choice(x) for k, x in options.items()} | fixed)


def _killed_and_resumed(draw, settings, seen, **options):
    """Trains, and perhaps dies on the way. `seen` gets the weights of each round."""
    death, own = draw.randrange(1, 2 * options["rounds"]), {}

    def callback(number, state, _):
        nonlocal death
        np.testing.assert_array_equal(
            own.setdefault(number, state.params), state.params
        )
        if number == death:
            death = None
            raise draw.choice([KeyboardInterrupt, ConnectionError])

    options |= settings.options() | {"callback": callback}
    try:
        result = learning.train(settings.process(), CLIENTS, **options)
    except (KeyboardInterrupt, ConnectionError):
        result = learning.train(settings.process(), CLIENTS, **options)
    seen.update(own)
    return result


def _changes(old, new):
    """Names what a checkpoint must object to."""
    a, b = (x.options() | x.process().settings for x in (old, new))
    a["cohort_size"], b["cohort_size"] = (x.get("cohort_size", TOTAL) for x in (a, b))
    names = {k for k in a | b if a.get(k) != b.get(k)} - {"delta"}
    return names | (
        {"round"} if old.process().round is not new.process().round else set()
    )


def check(seed, folder):
    """Runs a few stages, each of which goes on from the last with other settings."""
    draw, loop, seen = random.Random(seed), Loop(), {}
    algorithm = draw.choice(["fed_avg", "fed_prox", "fed_sgd", "scaffold"])
    aggregator = draw.choice(PLAIN + PRIVATE * (algorithm != "scaffold"))
    settings = _drawn(draw, algorithm=algorithm, aggregator=aggregator)
    state, saved, done = settings.process().initialize(seed), None, 0
    for stage in range(draw.randint(2, 4)):
        kept = {k: x for k, x in vars(settings).items() if draw.random() < 0.6}
        old, settings = (
            settings,
            _drawn(draw, **kept | {"algorithm": algorithm, "aggregator": aggregator}),
        )
        way, rounds = (
            draw.choice(["checkpoint", "checkpoint", "state", "loop"]),
            done + draw.randint(1, 5),
        )
        if way == "loop":
            for _ in range(done, rounds):
                cohort = tuple(draw.sample([*DATA], 3))
                state, _ = settings.process().next(state, CLIENTS[list(cohort)])
                loop.follow(settings, cohort, state.params, is_drawn=False)
            saved = None
        else:
            options = {
                "rounds": rounds,
                "seed": seed,
                "checkpoint_every": draw.randint(1, 3),
            }
            if way == "checkpoint" and saved:
                options |= {"checkpoints": saved, "changed": _changes(old, settings)}
                if options["changed"]:
                    with pytest.raises(ValueError, match="is of another run"):
                        learning.train(
                            settings.process(),
                            CLIENTS,
                            **options | settings.options() | {"changed": ()},
                        )
            else:
                saved = folder / str(stage) if way == "checkpoint" else None
                options |= {
                    "checkpoints": saved,
                    "state": pickle.loads(pickle.dumps(state)),
                }
            state, history = _killed_and_resumed(draw, settings, seen, **options)
            for row, cohort in zip(history, history.cohorts, strict=True):
                if row["round"] > done:
                    loop.follow(
                        settings, cohort, seen[row["round"]], not settings.sampler
                    )
                if aggregator in PRIVATE:
                    want = by_hand.epsilon(
                        loop.by_round[row["round"] - 1], settings.delta
                    )
                    assert row["epsilon"] == pytest.approx(want, rel=1e-6)
        done = rounds
        assert int(state.round) == len(loop.by_round) == done
        np.testing.assert_allclose(state.params, loop.weights, atol=2e-5)
        if aggregator in PRIVATE:
            want = by_hand.epsilon(loop.events)
            assert state.epsilon(by_hand.DELTA) == pytest.approx(want, rel=1e-6)


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    for seed in range(int(sys.argv[1])):
        print(seed, end=" ", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            check(seed, pathlib.Path(folder))
    print("All agree.")
