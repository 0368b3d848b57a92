"""A whole plan as JAX functions."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from tff_xla._src import effects, jaxprs, rewrites
from tff_xla._src.compiler import stages
from tff_xla._src.compiler.plan import Plan, Var
from tff_xla._src.lowering import error_codes, local_calls
from tff_xla._src.lowering.chunks import Options
from tff_xla._src.lowering.client_inputs import RaggedInput
from tff_xla._src.lowering.client_pass import ClientPass


class Inputs(NamedTuple):
    """The arguments of a lowered plan."""

    values: list[Any]  # For each input: a feed if it is per client, else sealed.
    slot_table: Any  # A `SlotTable`, or `None` if no step involves the clients.
    entropy: Any


class Lowered:
    """A plan as a chain of phases. Each but the first begins with a pass's collectives.

    Called as a whole it is one function. The phases can also be compiled one by one,
    so that no device waits in a collective for another to finish its clients.
    """

    def __init__(
        self, plan: Plan, options: Options, drawing: list[str] | None = None
    ) -> None:
        """`drawing`, if given, gets the names of the steps that need the entropy."""
        self._plan, self._options, self._drawing = plan, options, drawing
        self._stages = stages.into_stages(plan)
        self.passes = {
            index: ClientPass(stage, options)
            for index, stage in enumerate(self._stages)
            if stage.clients or stage.aggregations
        }
        self._vars = [*plan.inputs, *(v for step in plan.steps for v in step.outputs)]
        self._failures = effects.Failures()
        self._streams = itertools.count()

    def __call__(self, inputs: Inputs) -> tuple[list[Any], list[Any]]:
        """Returns the sealed outputs, and the error codes of the checks."""
        made: list[Any] = []
        for phase in self.phases():
            made.append(phase(inputs, made))
        return made[-1]

    def phases(self) -> list[Callable[[Inputs, list[Any]], Any]]:
        """Each takes the inputs and the results of the phases before it."""
        starts = [0, *(index + 1 for index in self.passes)]
        return [functools.partial(self._phase, start) for start in starts]

    def check(self, codes: list[Any]) -> None:
        """Raises the first failure. Only a program with checks is waited for."""
        for code in codes:
            error_codes.raise_if_failed(code, self._failures)

    def require(self, ok: Any, message: str) -> Any:
        """Returns the error code of a check that is no part of the plan."""
        number = np.int32(self._failures.code(message))
        return error_codes.of(error_codes.SERVER, number * ~jnp.all(ok))

    def _late_rule(self) -> jaxprs.Rule | None:
        """The CPU's rewrites cannot be differentiated, so they wait for the leaves'."""
        if not self._options.differentiable:
            return None
        return rewrites.evaluate if self._options.rewrites else jaxprs.bind

    def _phase(self, index: int, inputs: Inputs, earlier: list[Any]) -> Any:
        source = local_calls.Source(
            inputs.entropy,
            self._failures,
            self._streams,
            self._drawing,
            self._late_rule(),
        )
        env = {
            var: x.read(0) if isinstance(x, RaggedInput) and not var.per_client else x
            for var, x in zip(self._plan.inputs, inputs.values, strict=True)
        }
        for values, _, _ in earlier:
            env |= {self._vars[number]: value for number, value in values.items()}
        known, codes = set(env), []
        if earlier:
            partial, slot_table = earlier[-1][1], inputs.slot_table
            totals, code = self.passes[index - 1].combine(
                partial, env, slot_table, source
            )
            env |= totals
            codes.append(code)
        server = source.thread()
        if index < len(self._stages):
            server.run(self._stages[index].server, env)
        if index not in self.passes:
            outputs = self._outputs(env, server)
            codes = [
                *(v for p in earlier for v in p[2]),
                *codes,
                server.error_code(),
            ]
            return outputs, codes if self._failures else []
        partial, kept = self.passes[index].stream(env, inputs.slot_table, source)
        env |= kept
        made = {
            i: env[v] for i, v in enumerate(self._vars) if v in env and v not in known
        }
        return made, partial, [*codes, server.error_code()]

    def _outputs(
        self, env: dict[Var, Any], server: local_calls.EffectScope
    ) -> list[Any]:
        makers = {var: step for step in self._plan.steps for var in step.outputs}
        mesh = self._options.mesh

        def shared(var: Var) -> Any:
            value = server.evaluated(makers[var], env[var])
            if len(mesh.axis_names) > 1:  # The user decides how a model is sharded.
                return value
            return jax.lax.with_sharding_constraint(value, jax.NamedSharding(mesh, P()))

        outputs = [
            env[v].value if v.per_client else shared(v) for v in self._plan.outputs
        ]
        # A weakly typed result would change the dtype of the user's next operation.
        return jax.tree.map(lambda x: jnp.asarray(x, np.dtype(x.dtype)), outputs)
