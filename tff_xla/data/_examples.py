"""Parses TensorFlow's `Example` messages, without TensorFlow."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf import message

from tff_xla._src.frontends.tensorflow.graph import messages

_MESSAGES = {
    "Bytes": "value:1:bytes*",
    "Floats": "value:1:float*",
    "Integers": "value:1:int64*",
    "Feature": "bytes:1:Bytes floats:2:Floats integers:3:Integers",
    "Entry": "key:1:string value:2:Feature",
    "Features": "feature:1:Entry*",
    "Example": "features:1:Features",
}
_DTYPES = {"bytes": object, "floats": np.float32, "integers": np.int64}
# The messages hold flat lists. These are the shapes that TFF's loaders give them.
_SHAPES = {
    ("pixels", 784): (28, 28),
    ("image", 3072): (32, 32, 3),
    ("image", 21168): (84, 84, 3),
}
# CelebA's attributes, which are stored as integers and read as Booleans.
_ATTRIBUTES = """
    arched_eyebrows attractive bags_under_eyes bald bangs big_lips big_nose black_hair
    blond_hair blurry brown_hair bushy_eyebrows chubby double_chin eyeglasses
    five_o_clock_shadow goatee gray_hair heavy_makeup high_cheekbones male
    mouth_slightly_open mustache narrow_eyes no_beard oval_face pale_skin pointy_nose
    receding_hairline rosy_cheeks sideburns smiling straight_hair wavy_hair
    wearing_earrings wearing_hat wearing_lipstick wearing_necklace wearing_necktie young
"""


@functools.cache
def _example_class() -> Any:
    return messages.make_class(_MESSAGES, "Example", one_of="Feature")


def columns(records: Sequence[bytes]) -> dict[str, np.ndarray]:
    """Returns a column for each feature. Raises `ValueError` unless all are alike."""
    rows: list[dict[str, np.ndarray]] = []
    for number, record in enumerate(records):
        try:
            entries = _example_class().FromString(record).features.feature
        except (message.DecodeError, TypeError):
            entries = ()
        rows.append({entry.key: _array(entry.key, entry.value) for entry in entries})
        if not rows[-1]:
            raise ValueError(f"example {number} is not a `tf.train.Example`")
        for name in rows[0] | rows[-1]:
            first, own = (_form(row.get(name)) for row in (rows[0], rows[-1]))
            if first != own:
                raise ValueError(
                    f"`{name}` is {own} in example {number}, but {first} in the first"
                )
    found = {name: np.stack([row[name] for row in rows]) for name in sorted(rows[0])}
    if found.keys() == {"label", "pixels"}:
        found["label"] = found["label"].astype(np.int32)
    if found.keys() == {"coarse_label", "image", "label"}:
        found["image"] = found["image"].astype(np.uint8)
    if "image" in found and found["image"].shape[1:] == (84, 84, 3):
        for name in found.keys() & _ATTRIBUTES.split():
            found[name] = found[name].astype(bool)
    return found


def _array(name: str, feature: Any) -> np.ndarray:
    kind = feature.WhichOneof("value") or "floats"
    values = getattr(feature, kind).value
    array = np.fromiter(values, _DTYPES[kind], len(values))
    return array.reshape(() if len(array) == 1 else _SHAPES.get((name, len(array)), -1))


def _form(array: np.ndarray | None) -> str:
    return "missing" if array is None else f"{array.dtype}{[*array.shape]}"
