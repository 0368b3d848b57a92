"""A whole plan as JAX functions."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler.lowering import error_codes
from tff_xla._src.compiler.lowering.accumulators import Device
from tff_xla._src.compiler.lowering.client_inputs import RaggedInput
from tff_xla._src.compiler.lowering.client_pass import ClientPass
from tff_xla._src.compiler.lowering.local_calls import EffectScope, EffectSource, Env
from tff_xla._src.compiler.lowering.options import Options
from tff_xla._src.compiler.planning import stages
from tff_xla._src.compiler.planning.plan import Plan, Var, makers
from tff_xla._src.passes import effects, padding
from tff_xla._src.passes.kernels import server as server_kernels
from tff_xla._src.passes.pipeline import Pipeline


class Inputs(NamedTuple):
    """The arguments of a lowered plan."""

    values: list[PyTree]  # One for each input; see `client_inputs` for the clients'.
    slot_table: Any  # A `SlotTable`, or `None` if no step involves the clients.
    entropy: Any  # The call's random bits and its time; see `effects.initial_state`.


# Takes the inputs, and the results of the phases before it.
Phase = Callable[[Inputs, list[PyTree]], PyTree]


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
        self.pipeline = Pipeline(options.passes)
        self.passes = {
            index: ClientPass(stage, options, self.pipeline)
            for index, stage in enumerate(self._stages)
            if stage.clients or stage.aggregations
        }
        self._makers = makers(plan.steps)
        self._vars = [*plan.inputs, *self._makers]
        self._failures = effects.Failures()
        self._streams = itertools.count()
        self._warned: set[str] = set()
        # Rewrites have no derivatives, so they come last.
        self._late_rule = self.pipeline.rule if options.differentiable else None

    def __call__(self, inputs: Inputs) -> tuple[list[PyTree], list[Array]]:
        """Returns the outputs, and the error codes of the checks."""
        made: list[PyTree] = []
        for phase in self.phases():
            made.append(phase(inputs, made))
        return made[-1]

    def phases(self) -> list[Phase]:
        """Lists the phases. The last returns what a call of the whole does."""
        starts = [0, *(index + 1 for index in self.passes)]
        phase = padding.warning_of_repeats(self._warned)(self._phase)
        return [functools.partial(phase, start) for start in starts]

    def check(self, codes: list[Array]) -> None:
        """Raises the first failure. Only a program with checks is waited for."""
        for code in codes:
            error_codes.raise_if_failed(code, self._failures)

    def require(self, ok: Array, message: str) -> jax.Array:
        """Returns the error code of a check that is no part of the plan."""
        number = np.int32(self._failures.code(message))
        return error_codes.of(error_codes.SERVER, number * ~jnp.all(ok))

    def _phase(self, index: int, inputs: Inputs, earlier: list[PyTree]) -> PyTree:
        """Combines the pass before, and runs stage `index` up to its collectives.

        Unless it is the last, it returns the values that it made, by their number, each
        device's accumulated states, and its error codes.
        """
        shared = self._failures, self._streams, self._drawing, self._late_rule
        source = EffectSource(inputs.entropy, *shared)
        env = {
            var: x.read(0) if isinstance(x, RaggedInput) and not var.per_client else x
            for var, x in zip(self._plan.inputs, inputs.values, strict=True)
        }
        for values, _, _ in earlier:
            env |= {self._vars[number]: value for number, value in values.items()}
        known, codes = set(env), []
        outer = Device(env, inputs.slot_table, source)  # It sees what `env` gains.
        if earlier:
            totals, code = self.passes[index - 1].combine(outer, earlier[-1][1])
            env |= totals
            codes.append(code)
        rule = functools.partial(server_kernels.rule, self.pipeline)
        server = EffectScope(source, rule=rule)
        if index < len(self._stages):
            server.run(self._stages[index].server, env)
        if index not in self.passes:
            outputs = self._outputs(env, server)
            before = [code for phase in earlier for code in phase[2]]
            codes = [*before, *codes, server.error_code()]
            return outputs, codes if self._failures else []
        states, kept = self.passes[index].run_clients(outer)
        env |= kept
        new = env.keys() - known
        made = {i: env[var] for i, var in enumerate(self._vars) if var in new}
        return made, states, [*codes, server.error_code()]

    def _outputs(self, env: Env, server: EffectScope) -> list[PyTree]:
        mesh, wanted = self._options.mesh, self._plan.outputs

        def shared(var: Var) -> PyTree:
            value = server.evaluated(self._makers[var], env[var])
            if len(mesh.axis_names) > 1:  # The user decides how a model is sharded.
                return value
            return jax.lax.with_sharding_constraint(value, jax.NamedSharding(mesh, P()))

        outputs = [env[v].value if v.per_client else shared(v) for v in wanted]
        # A weakly typed result would change the dtype of the user's next operation.
        return jax.tree.map(lambda x: jnp.asarray(x, np.dtype(x.dtype)), outputs)
