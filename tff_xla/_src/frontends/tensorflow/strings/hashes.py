"""The 64-bit hash functions that TensorFlow promises never to change."""

_MASK = 2**64 - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MURMUR = 0xC6A4A7935BD1E995


def _word(data: bytes, start: int, size: int = 8) -> int:
    """Reads a little-endian number. A negative `start` counts from the end."""
    return int.from_bytes(data[start : start + size or None], "little")


def _rotate(x: int, right: int) -> int:
    x &= _MASK
    return (x >> right | x << (64 - right)) & _MASK


def _fold(x: int) -> int:
    x &= _MASK
    return x ^ x >> 47


def _mix(u: int, v: int, multiplier: int) -> int:
    return _fold((v ^ _fold((u ^ v) * multiplier)) * multiplier) * multiplier & _MASK


def farm(data: bytes) -> int:
    """Returns FarmHash's `Fingerprint64`."""
    size = len(data)
    m = _K2 + 2 * size
    if size == 0:
        return _K2
    if size < 4:
        y, z = data[0] + (data[size // 2] << 8), size + (data[-1] << 2)
        return _fold(y * _K2 ^ z * _K0) * _K2 & _MASK
    if size < 8:
        return _mix(size + (_word(data, 0, 4) << 3), _word(data, -4, 4), m)
    if size <= 16:
        a, b = _word(data, 0) + _K2, _word(data, -8)
        return _mix(_rotate(b, 37) * m + a, (_rotate(a, 25) + b) * m, m)
    if size > 64:
        return _farm_blocks(data)

    def stir(a: int, b: int, c: int, d: int, salt: int) -> tuple[int, int]:
        y = _rotate(a + b, 43) + _rotate(c, 30) + d
        return y, _mix(y, a + _rotate(b + salt, 18) + c, m)

    a = _word(data, 0) * (_K1 if size <= 32 else _K2)
    y, z = stir(a, _word(data, 8), _word(data, -8) * m, _word(data, -16) * _K2, _K2)
    if size <= 32:
        return z
    c, d = (y + _word(data, -32)) * m, (z + _word(data, -24)) * m
    return stir(_word(data, 16) * m, _word(data, 24), c, d, a)[1]


def _farm_blocks(data: bytes) -> int:
    def absorb(words: list[int], a: int, b: int) -> tuple[int, int]:
        a += words[0]
        total = a + words[1] + words[2]
        b = _rotate(b + a + words[3], 21) + _rotate(total, 44) + a
        return (total + words[3]) & _MASK, b & _MASK

    x, y = 81 * _K2 + _word(data, 0), 81 * _K1 + 113
    z = _fold(y * _K2 + 113) * _K2
    v = w = (0, 0)
    m, weight = _K1, 1
    whole = (len(data) - 1) // 64 * 64
    for start in range(0, whole + 1, 64):
        if start == whole:  # The last block overlaps the one before it.
            start, m, weight = len(data) - 64, _K1 + ((z & 0xFF) << 1), 9
            first = w[0] + len(data) - 1 - whole
            v, w = (v[0] + first, v[1]), (2 * first + v[0], w[1])
        words = [_word(data, start + i) for i in range(0, 64, 8)]
        x = _rotate(x + y + v[0] + words[1], 37) * m ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * m + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * m
        v = absorb(words[:4], v[1] * m, x + w[0])
        w = absorb(words[4:], z + w[1], y + words[2])
        x, z = z, x
    return _mix(_mix(v[0], w[0], m) + _fold(y) * _K0 + z, _mix(v[1], w[1], m) + x, m)


def _murmur_step(state: int, word: int) -> int:
    return (state ^ _fold(word * _MURMUR) * _MURMUR) * _MURMUR & _MASK


def murmur(data: bytes) -> int:
    """Returns MurmurHash64A, with TensorFlow's seed."""
    state, whole = 0xDECAFCAFFE ^ len(data) * _MURMUR, len(data) // 8 * 8
    for start in range(0, whole, 8):
        state = _murmur_step(state, _word(data, start))
    if whole < len(data):
        state = (state ^ _word(data, whole)) * _MURMUR
    return _fold(_fold(state) * _MURMUR)


def combine(first: int, second: int) -> int:
    """Returns the fingerprint of two fingerprints."""
    return _fold(_fold(_murmur_step(first ^ _MURMUR, second)) * _MURMUR)


def sip(data: bytes, key: tuple[int, ...]) -> int:
    """Returns SipHash-2-4."""
    constants = b"somepseu", b"dorandom", b"lygenera", b"tedbytes"
    v = [int.from_bytes(c) ^ key[i % 2] & _MASK for i, c in enumerate(constants)]

    def rounds(count: int) -> None:
        for _ in range(count):
            for a, b, left in ((0, 1, 13), (2, 3, 16), (2, 1, 17), (0, 3, 21)):
                v[a] = (v[a] + v[b]) & _MASK
                v[b] = _rotate(v[b], 64 - left) ^ v[a]
                if b == 1:
                    v[a] = _rotate(v[a], 32)

    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])
    for start in range(0, len(padded), 8):
        v[3] ^= _word(padded, start)
        rounds(2)
        v[0] ^= _word(padded, start)
    v[2] ^= 0xFF
    rounds(4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]
