"""What a server's step gets of each client, and the states that it gives back."""

import inspect
from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
from federated_language import Value

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import traffic
from tff_xla.learning._algorithms.steps import Algorithm
from tff_xla.learning._federated import PyTree, apply
from tff_xla.learning._models import local_weights


class Stacks:
    """The parameters of an algorithm's server step that have a row for each client."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._step = step = algorithm.server_step
        names = [*inspect.signature(step).parameters] if step else []
        self._values = [k for k in names[2:] if k in algorithm.values.example()]
        self._has_each = "each" in names
        self._third = names[2] if names[2:] else None  # It gets any `extra`.
        self._local, self._first = local_weights.unstored(algorithm.client_state)
        self.state_bytes = sum(x.nbytes for x in jax.tree.leaves(self._first))
        self._names = {*algorithm.values.common, *self._values}
        # Only a step that may get stacks can return one, for which clients need a row.
        self.needs_rows = self._first is not None and bool(
            self._values or self._has_each
        )

    def gathered(self, sent: Value, clients: Value) -> Value | None:
        """Returns them at the server by name, or `None` if the step takes none."""
        for_extra = self._third if traffic.tensors_of(sent.extra) else None
        own = {k: clients["values"][k] for k in self._values if k != for_extra}
        if traffic.tensors_of(sent.each):
            if not self._has_each or "each" in self._names:
                raise ValueError(
                    "`Report.each` is for a `server_step(state, update, extra, each)`. "
                    "There is no such step, or one of `values` has that name too."
                )
            if for_extra == "each":
                raise ValueError(
                    "The reports have `extra` and `each`, so the `server_step` takes "
                    "`(state, update, extra, each)`."
                )
            own["each"] = sent.each
        return tff_xla.federated_stack(fl.federated_zip(own)) if own else None

    def call(
        self, state: PyTree, update: PyTree, extra: PyTree, named: dict[str, Any]
    ) -> Any:
        """Calls the step. `named` has the stacks, and the hyperparameters it takes."""
        step: Callable[..., Any] = self._step  # type: ignore[assignment]
        if self._third in named and not jax.tree.leaves(extra):
            return step(state, update, **named)
        return step(state, update, extra, **named)

    def checked(self, states: PyTree, stacks: PyTree) -> PyTree:
        """Returns the step's new states in the right dtypes, or says what is wrong."""
        if states is None:
            return None
        if self._first is None or not stacks:
            raise ValueError(
                "A `server_step` can return the clients' states only if there is a "
                "`client_state`, and the step takes `each` or a client's own value."
            )
        count = jax.tree.leaves(stacks)[0].shape[0]
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), self._first
        )
        try:
            return _checks.conformed("the stack of new states", states, like)
        except ValueError as error:
            raise ValueError(
                f"{error} A `server_step` returns a state like `client_state` for each "
                f"of the cohort's {count} clients, stacked on a first axis."
            ) from None

    def dealt(self, states: Value, kept: Value, clients: Value) -> Value:
        """Returns what each client keeps, with its row of `states` as its state."""

        def own_state(states: PyTree, row: jax.Array) -> PyTree:
            return jax.tree.map(lambda x: jnp.take(x, row, 0, mode="clip"), states)

        new = apply(own_state, fl.federated_broadcast(states), clients["row"])
        if not jax.tree.leaves(self._local):
            return new
        return apply(local_weights.stored, kept["local"], new)
