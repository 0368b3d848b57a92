"""Ops that hash strings and crosses of features."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule
from tff_xla._src.frontends.tensorflow.strings import hashes, string_tensors
from tff_xla._src.frontends.tensorflow.strings.string_tensors import each, vector


@numpy_rule("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
def _bucket(node: Node, x: np.ndarray) -> np.ndarray:
    fn: Callable[[bytes], int] = hashes.farm if "Fast" in node.op else hashes.murmur
    if "Strong" in node.op:
        fn = functools.partial(hashes.sip, key=node["key"])
    return each(lambda text: fn(text) % node["num_buckets"], x, dtype=np.int64)


@numpy_rule("Fingerprint")
def _fingerprint(node: Node, x: np.ndarray, method: np.ndarray) -> np.ndarray:
    if method.item() != b"farmhash64":
        raise ValueError(f"Unsupported method: {method.item()!r}.")
    prints = each(hashes.farm, x, dtype="<u8") if x.dtype == object else x
    if x.dtype != object or x.size != len(x):
        prints = vector((hashes.farm(row.tobytes()) for row in prints), "<u8")
    return prints.reshape(-1, 1).view(np.uint8)


def _features(
    node: Node, inputs: tuple[np.ndarray, ...]
) -> list[list[list[bytes | int]]]:
    """Returns, for each column and each row of the batch, the features."""
    count = node["N"]
    columns = []
    for i in range(count):
        indices, values, shape = inputs[i : 3 * count : count]
        columns.append([values[indices[:, 0] == r].tolist() for r in range(shape[0])])
    return columns + [dense.tolist() for dense in inputs[3 * count :]]


@numpy_rule(
    "SparseCross",
    "SparseCrossV2",
    outputs=("output_indices", "output_values", "output_shape"),
    defaults={"hashed_output": False, "out_type": np.dtype(object)},
)
def _cross(node: Node, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    separator = b"_X_"
    if node.op == "SparseCrossV2":
        inputs, separator = inputs[:-1], inputs[-1].item()

    def join(features: tuple[bytes | int, ...]) -> bytes | int:
        if not node["hashed_output"]:
            return separator.join(
                x if isinstance(x, bytes) else b"%d" % x for x in features
            )
        prints = (hashes.farm(x) if isinstance(x, bytes) else x for x in features)
        total = functools.reduce(hashes.combine, prints, node["hash_key"])
        return total % (node["num_buckets"] or 2**63 - 1)

    batch = zip(*_features(node, inputs), strict=True)
    return string_tensors.sparse(
        [list(map(join, itertools.product(*row))) for row in batch], node["out_type"]
    )
