"""One pass over the clients: a loop on each device, and then the collectives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tff_xla._src import batching, jaxprs, padding, rewrites
from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler.plan import Aggregate, Aggregation, Var
from tff_xla._src.compiler.stages import Stage
from tff_xla._src.lowering import accumulators, chunks, error_codes, local_calls
from tff_xla._src.lowering.chunks import Options
from tff_xla._src.lowering.client_inputs import AXIS, SlotTable, StackedInput
from tff_xla._src.sequences import columns


class ClientPass:
    """Streams each device's clients through their steps and into the accumulators."""

    def __init__(self, stage: Stage, options: Options) -> None:
        self._stage, self._options = stage, options
        self._folds = {step: _accumulator(step) for step in stage.aggregations}
        self._makers = {var: call for call in stage.clients for var in call.outputs}
        self._reads = plans.free_vars([*stage.clients, *stage.aggregations])
        self.chunk_size = 1  # As last traced.

    def stream(
        self, env: dict[Var, Any], slot_table: SlotTable, source: local_calls.Source
    ) -> tuple[Any, dict[Var, StackedInput]]:
        """Returns each device's states, and the client values to keep."""
        shared = [var for var in self._reads if not var.per_client]
        fed = [var for var in self._reads if var.per_client]

        def on_device(
            values: Any, feeds: Any, slot_table: SlotTable, entropy: Any
        ) -> Any:
            device = _device(shared, values, slot_table, source, entropy)
            states, kept, code = self._loop(device, dict(zip(fed, feeds, strict=True)))
            return jax.tree.map(lambda x: x[None], (states, code)), kept

        feeds = [env[var] for var in fed]
        specs = (P(), [feed.specs() for feed in feeds], slot_table.specs(), P())
        partial, kept = self._shard(on_device, specs, P(AXIS))(
            [env[var] for var in shared], feeds, slot_table, source.entropy
        )
        return partial, dict(
            zip(self._stage.kept, map(StackedInput, kept), strict=True)
        )

    def combine(
        self,
        partial: Any,
        env: dict[Var, Any],
        slot_table: SlotTable,
        source: local_calls.Source,
    ) -> tuple[dict[Var, Any], Any]:
        """Returns the results of the aggregations, and the pass's error code."""
        customs = [step for step in self._folds if isinstance(step, Aggregate)]
        shared = [var for step in customs for var in step.merge_captured]

        def on_device(
            partial: Any, values: Any, slot_table: SlotTable, entropy: Any
        ) -> Any:
            device = _device(shared, values, slot_table, source, entropy)
            states, code = jax.tree.map(lambda x: x[0], partial)
            results: list[Any] = []
            for (step, fold), state in zip(self._folds.items(), states, strict=True):
                with local_calls.blame(step):
                    outputs, own = fold.combine(device, state)
                results += outputs
                code = error_codes.first(code, own)
            if not source.failures:
                return results, error_codes.PASSED
            codes = accumulators.over_devices(lax.all_gather, code[None], tiled=True)
            return results, error_codes.first_row(codes)

        specs = (P(AXIS), P(), slot_table.specs(), P())
        results, code = self._shard(on_device, specs, P())(
            partial, [env[var] for var in shared], slot_table, source.entropy
        )
        outputs = [var for step in self._folds for var in step.outputs]
        return dict(zip(outputs, results, strict=True)), code

    def _shard(self, fn: Callable[..., Any], inputs: Any, outputs: P) -> Any:
        # Only `clients` is manual, so that leaves can shard over any other axis.
        return jax.shard_map(
            fn,
            mesh=self._options.mesh,
            in_specs=inputs,
            out_specs=outputs,
            axis_names={AXIS},
            check_vma=False,
        )

    def _client(self, device: accumulators.Device, feeds: Any, slot: Any) -> Any:
        """Runs one client; returns its members, its kept values and its error code."""
        env = device.shared | {var: feed.read(slot) for var, feed in feeds.items()}
        thread = device.source.thread(columns.row(device.slot_table.clients, slot))
        thread.run(self._stage.clients, env)
        members = [
            [thread.evaluated(s, env[v]) for v in s.members] for s in self._folds
        ]
        kept = [thread.evaluated(self._makers[v], env[v]) for v in self._stage.kept]
        return members, kept, thread.error_code()

    def _loop(self, device: accumulators.Device, feeds: Any) -> Any:
        options, slots = self._options, len(device.slot_table.clients)
        tuned = options.rewrites and not options.differentiable
        # What is worth narrowing is too large for a CPU to run in chunks unasked.
        with padding.narrowed(tuned and options.chunk_size in (None, 1)):
            client, consts = jaxprs.trace(
                lambda slot: self._client(device, feeds, slot), np.int32(0)
            )
        client = client.pruned()
        count, store = device.slot_table.counts[0], accumulators.Store()
        self.chunk_size = chunk = chunks.size(client.jaxpr, slots, options)
        run = functools.partial(
            client, consts, rule=rewrites.evaluate if tuned else jaxprs.bind
        )

        def each_fold(method: str, *lists: Any, where: Any = ()) -> list[Any]:
            results = []
            for (step, fold), *args in zip(self._folds.items(), *lists, strict=True):
                with local_calls.blame(step):
                    results.append(getattr(fold, method)(device, *args, *where))
            return results

        def one(carry: Any, slot: Any) -> Any:
            members, kept, code = run(slot)
            return (
                each_fold("add", carry[0], members, where=[slot]),
                store.add(device, carry[1], kept, slot),
                error_codes.first(carry[2], code),
            )

        def run_chunk(slots: jax.Array, real: jax.Array) -> Any:
            if options.differentiable:  # Each leaf is a primitive that batches itself.
                return jax.vmap(run)(slots)
            jaxpr, own = client.jaxpr, consts
            accelerator = not options.on_cpu and len(options.mesh.axis_names) == 1
            if tuned or accelerator:
                rule = rewrites.evaluate if tuned else rewrites.on_accelerator
                one = functools.partial(client, consts, rule=rule)
                rewritten, own = jaxprs.trace(one, np.int32(0))
                jaxpr = rewritten.jaxpr
            results = batching.vmap(
                jaxpr, own, [slots], [True], active=real, accelerator=accelerator
            )
            return jax.tree.unflatten(jax.tree.structure(client.out_shape), results)

        def several(carry: Any, index: Any) -> Any:
            rows = index * chunk + jnp.arange(chunk, dtype=np.int32)
            real = rows < count
            members, kept, codes = run_chunk(jnp.minimum(rows, count - 1), real)
            codes = jnp.where(real[:, None], codes, error_codes.PASSED[None])
            where = [index * chunk, real]
            return (
                each_fold("add_chunk", carry[0], members, where=where),
                store.add_chunk(device, carry[1], kept, *where),
                error_codes.first(carry[2], error_codes.first_row(codes)),
            )

        members, kept, _ = client.out_shape
        start = (
            each_fold("start", members),
            store.start(device, kept),
            error_codes.PASSED,
        )
        steps, most = (count + chunk - 1) // np.int32(chunk), -(-slots // chunk)
        if most == 1 and options.mesh.size == 1:  # A loop would ask the host twice.
            return (one if chunk == 1 else several)(start, np.int32(0))
        return device.source.loop(one if chunk == 1 else several, start, steps, most)


def _device(
    shared: list[Var],
    values: Any,
    slot_table: SlotTable,
    source: local_calls.Source,
    entropy: Any,
) -> accumulators.Device:
    """Gathers the arguments of a `shard_map`, which replace those outside it."""
    env = dict(zip(shared, values, strict=True))
    local = dataclasses.replace(source, entropy=entropy)
    return accumulators.Device(env, slot_table, local)


def _accumulator(step: Aggregation) -> accumulators.Accumulator:
    if isinstance(step, Aggregate):
        return accumulators.Custom(step)
    if step.kind == "stack":
        return accumulators.Stack()
    return accumulators.Elementwise(step.kind, [var.type.dtype for var in step.outputs])
