"""Small random changes to bytes, to protos and to JSON. `rng` is a `random.Random`."""

from google.protobuf import descriptor

_INTEGERS = [0, 1, 2, 3, 7, 9, 20, -1, -2, 1000, 2**31 - 1, -(2**31), 2**40, 2**62]
_JSON = [*_INTEGERS, None, True, 0.5, "", "V8", "object", "float64", [], [[]], {}]


def of_bytes(rng, data):
    data = bytearray(data)
    start = rng.randrange(len(data))
    end = start + rng.randint(1, 16)
    match rng.randrange(8):
        case 0:
            del data[start:]
        case 1:
            del data[start:end]
        case 2:
            data[start:start] = rng.randbytes(end - start)
        case 3 | 4:
            data[start] = rng.choice([0, 1, 2, 9, 0x7F, 0x80, 0xFF])
        case _:
            data[start] ^= 1 << rng.randrange(8)
    return bytes(data)


def messages(proto):
    """Yields a message and all those inside it."""
    yield proto
    for field, value in proto.ListFields():
        if field.message_type:
            for child in value if hasattr(value, "append") else [value]:
                yield from messages(child)


def of_proto(rng, proto):
    """Drops, repeats or replaces one field in place, mostly with another's value."""
    places = {}
    for message in messages(proto):
        for field, value in message.ListFields():
            places.setdefault(field, []).append((message, value))
    # By field first, or the many types would drown all else.
    field = rng.choice(list(places))
    (message, value), (_, other) = rng.choices(places[field], k=2)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif hasattr(value, "append"):
        index, item = rng.randrange(len(value)), rng.choice(other)
        if rng.random() < 0.4:
            del value[index]
        elif field.message_type:
            value.insert(index, _copy(item))
        else:
            value[index] = _scalar(rng, field, item)
    elif field.message_type:
        value.CopyFrom(_copy(other))
    else:
        setattr(message, field.name, _scalar(rng, field, other))


def _copy(message):
    return type(message).FromString(message.SerializeToString())


def _scalar(rng, field, other):
    kinds = descriptor.FieldDescriptor
    if isinstance(other, bool):
        return not other
    if isinstance(other, bytes) and other:
        return of_bytes(rng, other)
    if field.cpp_type in (kinds.CPPTYPE_INT32, kinds.CPPTYPE_ENUM):
        return rng.choice([n for n in _INTEGERS if n < 2**31])
    return rng.choice(_INTEGERS) if field.cpp_type == kinds.CPPTYPE_INT64 else other


def of_json(rng, tree):
    """Drops or replaces one value in place."""
    parent, key = rng.choice(list(_slots(tree)))
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(_JSON)


def _slots(tree):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _slots(tree[key])
