"""FedBuff, whose clients train on weights of earlier rounds."""

import functools
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators.aggregators import AggregatorLike
from tff_xla.learning._algorithms.arrivals import Arrivals
from tff_xla.learning._algorithms.client import Client
from tff_xla.learning._algorithms.custom import REPLACE, algorithm
from tff_xla.learning._algorithms.optimizers import OptimizerLike
from tff_xla.learning._algorithms.process import Process
from tff_xla.learning._algorithms.report import Report
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._algorithms.values import Given
from tff_xla.learning._data.client_ids import Cohort
from tff_xla.learning._federated import PyTree, difference
from tff_xla.learning._models import Model

Speeds = (
    Callable[[np.random.Generator, int], ArrayLike] | Mapping[Any, float] | ArrayLike
)


def _log_normal(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.lognormal(0, 0.5, count)


def _inverse_root(staleness: jax.Array) -> jax.Array:
    return (1.0 + staleness) ** -0.5


def fed_buff(
    model: Model,
    client_optimizer: OptimizerLike,
    server_optimizer: OptimizerLike = REPLACE,
    *,
    population: Cohort,
    buffer_size: int,
    concurrency: int,
    batch_size: int | None,
    speeds: Speeds = _log_normal,
    staleness_weight: Callable[[jax.Array], jax.Array | float] = _inverse_root,
    max_staleness: int = 32,
    epochs: int | str = 1,
    steps: int | str | None = None,
    shuffle: bool = True,
    aggregator: AggregatorLike = None,
    values: Given = None,
) -> Process:
    """FedBuff (Nguyen et al., 2022): asynchronous training on a simulated clock.

    Some clients train at all times, each on the weights that the server had when it
    started. When one finishes, another starts. A round ends when the server's buffer
    is full. An update's *staleness* is the number of rounds that ended meanwhile.

    Args:
        model: What to train.
        client_optimizer: As for `fed_avg`.
        server_optimizer: As for `fed_avg`.
        population: The clients that will be given to `train`.
        buffer_size: The updates in a round.
        concurrency: How many clients train at once.
        batch_size: As for `fed_avg`.
        speeds: Each client's speed; it takes the time `1 / speed` for an update. Give
            one number for all, an array, a mapping from ids, or a function of a NumPy
            generator and the number of clients. By default they are log-normal.
        staleness_weight: The factor of an update, given its staleness; by default
            `1 / sqrt(1 + staleness)`, as in the paper.
        max_staleness: A staler update is dropped. The state holds this many copies of
            the weights.
        epochs: As for `fed_avg`.
        steps: As for `fed_avg`.
        shuffle: As for `fed_avg`.
        aggregator: As for `fed_avg`. The paper has `mean(weighted=False)`.
        values: As for `fed_avg`.

    Returns:
        A `Process` that chooses its own cohorts in `train`. Its metrics include the
        `time`, the mean `staleness`, and how many updates were `too_stale`.

    Examples:
        >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
        >>> clients = tff_xla.Population({"fast": [4.0], "slow": [8.0]})
        >>> process = learning.fed_buff(
        ...     model, optax.sgd(0.5), population=clients, buffer_size=1, concurrency=2,
        ...     batch_size=1, speeds={"fast": 1.0, "slow": 0.4},
        ... )
        >>> state, history = learning.train(process, clients, rounds=3, progress=False)
        >>> [(row["time"], row["staleness"]) for row in history]
        [(1.0, 0.0), (2.0, 0.0), (2.5, 2.0)]
    """
    ids, kept = _ids_of(population), _checks.count("max_staleness", max_staleness)
    for name, count in ("buffer_size", buffer_size), ("concurrency", concurrency):
        if _checks.count(name, count) > len(ids):
            raise ValueError(f"`{name}` is {count}, but there are {len(ids)} clients.")

    def client_step(client: Client) -> Report:
        age = client.values["staleness"]
        slot = (client.round - age) % kept
        start = jax.tree.map(
            lambda now, past: jnp.where(age > 0, past[slot], now),
            client.params,
            client.shared,
        )
        report = client.train(client_optimizer, start=start)
        factor = jnp.where(age <= kept, staleness_weight(age), 0)
        update = jax.tree.map(lambda x: factor * x, difference(start, report.params))
        return report._replace(update=update, weight=report.weight * (age <= kept))

    def server_step(state: State, update: PyTree, _: None) -> tuple[PyTree, PyTree]:
        slot = state.round % kept
        return update, jax.tree.map(
            lambda past, now: past.at[slot].set(now), state.shared, state.params
        )

    fixed = tff_xla.capture(speeds) if callable(speeds) else _speeds(speeds, ids, 0)

    @functools.lru_cache(4)
    def clock(seed: int) -> Arrivals:
        return Arrivals(1 / _speeds(fixed, ids, seed), buffer_size, concurrency, seed)

    @functools.lru_cache(1)  # `train` and `next` both ask for each round.
    def schedule(seed: int, round: int) -> tuple[list[Hashable], Given, dict[str, Any]]:
        positions, ages, time = clock(seed).buffer(round)
        cohort = [ids[i] for i in positions.tolist()]
        metrics = {
            "time": np.float64(time),
            "staleness": ages.mean(),
            "too_stale": np.sum(ages > kept),
        }
        staleness = dict(zip(cohort, ages.tolist(), strict=True))
        return cohort, {"staleness": staleness}, metrics

    durations = np.float32(1 / _speeds(fixed, ids, 0))
    process = algorithm(
        model,
        client_step,
        server_step,
        batch_size=batch_size,
        epochs=epochs,
        steps=steps,
        shuffle=shuffle,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
        shared=jax.tree.map(
            lambda x: jnp.zeros((kept, *x.shape), x.dtype), model.params
        ),
        values={**(values or {}), "staleness": dict.fromkeys(ids[:1], 0)},
        schedule=schedule,
        shared_bytes=0,  # A client gets only the weights that it starts from.
        settings={
            "algorithm": "fed_buff",
            "population_size": len(ids),
            "buffer_size": int(buffer_size),
            "concurrency": int(concurrency),
            "max_staleness": kept,
            "checksum of the speeds": zlib.crc32(durations.tobytes()),
        },
    )
    if process.settings["noise_multiplier"] is not None:
        raise ValueError(
            "FedBuff's clients are not sampled as `epsilon` assumes, so it takes no "
            "private aggregator. Use `fed_avg`."
        )
    return process


def _ids_of(clients: Any) -> Sequence[Hashable]:
    if hasattr(clients, "ids"):
        return clients.ids
    return list(clients) if isinstance(clients, Mapping) else range(len(clients))


def _speeds(speeds: Any, ids: Sequence[Hashable], seed: int) -> np.ndarray:
    if callable(speeds):
        speeds = speeds(np.random.default_rng([seed, 0]), len(ids))
    elif hasattr(speeds, "items"):
        speeds = [speeds[client] for client in ids]
    array = np.array(speeds, float)
    if array.shape not in ((), (len(ids),)) or not np.all(
        (array > 0) & (array < np.inf)
    ):
        raise ValueError(
            f"`speeds` needs a positive number for each of {len(ids)} clients."
        )
    return np.broadcast_to(array, len(ids))
