"""A mapping whose updates leave it as it is, and cost only as much as they hold.

It is a hash trie with path copying (Bagwell, 2001): an update copies the few small
nodes on the way to its keys, and shares all the others.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias

# A dict holds the items; a list has a child for each value of five bits of a hash.
Node: TypeAlias = dict[Hashable, Any] | list["Node"]

_BITS, _WIDTH, _DEEPEST = 5, 32, 12
_MOST_ITEMS = 128  # In one dict. Copying these takes as long as one more level.
_MOST_AT_ROOT = 4096  # An update copies the root once, and not once for each key.


def values(node: Node, keys: Iterable[Hashable]) -> list[Any]:
    """Returns the value of each key, or `None`."""
    get = node.get if isinstance(node, dict) else functools.partial(_get, node)
    return list(map(get, keys))


def _get(node: Node, key: Hashable) -> Any:
    bits = hash((key,))  # An integer is its own hash; this spreads round numbers too.
    while isinstance(node, list):
        node, bits = node[bits % _WIDTH], bits >> _BITS
    return node.get(key)


def updated(node: Node, new: dict[Hashable, Any], depth: int = 0) -> Node:
    """Returns a mapping with the items of both, in which those of `new` win."""
    if isinstance(node, dict):
        new = node | new
        if len(new) <= (_MOST_ITEMS if depth else _MOST_AT_ROOT) or depth == _DEEPEST:
            return new
        node = [{}] * _WIDTH
    groups: dict[int, dict[Hashable, Any]] = {}
    for key, value in new.items():
        groups.setdefault((hash((key,)) >> _BITS * depth) % _WIDTH, {})[key] = value
    children = node.copy()
    for slot, group in groups.items():
        children[slot] = updated(node[slot], group, depth + 1)
    return children


def items(node: Node) -> Iterator[tuple[Hashable, Any]]:
    """Yields the items, in an order that differs from one Python run to the next."""
    if isinstance(node, dict):
        yield from node.items()
    else:
        for child in node:
            yield from items(child)
