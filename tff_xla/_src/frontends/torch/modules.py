"""Runs a user's module with other weights, and leaves it as it was."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch


class Snapshot:
    """A module's attributes as they are now.

    A copy of the module would not do, since hooks and losses may refer to the original.

    Attributes:
        weights: The parameters and buffers by name. A tied one has its first name.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        named = [*module.named_parameters(), *module.named_buffers()]
        self._names = {id(x): name for name, x in reversed(named)}
        self.weights = {name: x for name, x in named if self._names[id(x)] == name}
        self._layers = [(layer, _copied(vars(layer))) for layer in module.modules()]

    @contextlib.contextmanager
    def holding(
        self, weights: Mapping[str, torch.Tensor], training: bool
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Gives the module these weights for a while.

        Yields:
            A dict that is then filled with the weights that were assigned to.
        """
        originals = [(layer, vars(layer)) for layer, _ in self._layers]
        places, assigned = [], dict[str, torch.Tensor]()
        try:
            for layer, attributes in self._layers:
                layer.__dict__ = _copied(attributes)
                # PyTorch's public setters refuse a tensor in a parameter's place.
                for table in (layer._parameters, layer._buffers):
                    for key, x in table.items():
                        if x is not None:
                            table[key] = weights[name := self._names[id(x)]]
                            places.append((table, key, name))
            if not training:
                self.module.eval()
            yield assigned
            for table, key, name in places:
                if table[key] is not weights[name]:
                    assigned[name] = table[key]
        finally:
            for layer, attributes in originals:
                layer.__dict__ = attributes


def _copied(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(x) if isinstance(x, dict | list | set) else x
        for name, x in attributes.items()
    }
