"""Expressions, one to a line. A letter in braces is a hole for another expression.

    i j   int32 scalars             k     a count, from 0 to about 4
    b     a bool scalar             s     a seed
    v y   int32 vectors             w     one as long as `v`
    V     one that is not empty     t     an int32 matrix
    f     a float32 vector, with NaN, infinities and ties
    g     one as long as `f`        c     a float32 scalar
    o O   without NaN, whose rank TensorFlow leaves open; `O` is not empty
    h     finite, small and not empty, so that rounding stays small
    d e   datasets of int32 scalars         D     one of vectors

A letter stands for one value throughout a line. All of these are exact, so each may
feed a comparison; the `INEXACT` ones only go to a leaf's results. In a graph, `==` on
tensors is Python's: write `tf.equal`.
"""


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


# What is put into a hole once an expression is deep enough. The other names are fields.
ATOMS = {
    "i": ["a", "a", "{m}", "tf.size({x})", "tf.constant(2)"],
    "k": ["a % 4", "{m} % 3", "tf.size({x})", "tf.constant(3)", "tf.size({z}) // 2"],
    "b": ["a % 2 < 1", "{m} > 4", "tf.size({x}) > 1", "a % 3 > 0"],
    "s": ["tf.stack([a, 7])", "tf.stack([tf.size({x}), {m}])"],
    "v": ["{x}", "{x}", "{z}", "{x} + a % 5"],
    "t": ["{table}"],
    "f": ["{u}", "{u}", "floats({x})"],
    "c": ["3.0", "0.1", "7.0", "-0.3", "floats({m})", "floats(tf.size({x}))", "0.0"],
    "d": ["{numbers}", "{numbers}", "Dataset.from_tensor_slices({x})"],
    "D": ["{batches}", "{numbers}.batch(2)"],
}

# Holes that are always made of others.
DERIVED = {
    "V": ["tf.concat([{v}, [{i}]], 0)", "tf.pad({v}, [[1, 0]], constant_values=4)"],
    "o": ["tf.where(tf.math.is_nan({f}), 1.0, {f})"],
    "O": ["tf.concat([{o}, [floats({k})]], 0)"],
    "h": ["floats({V} % 7 - 3) / 2"],
    "w": ["{v}[::-1]", "{v} % 3", "tf.range(tf.size({v}))", "tf.roll({v}, {i}, 0)"],
    "g": ["{f}[::-1]", "tf.roll({f}, 1, 0)", "tf.fill(tf.shape({f}), {c})", "-{f}"],
}

# Of the length of `v`, so that a loop can carry them.
UPDATES = _lines("""
    {v} * 2 + {w}
    {v} - {i}
    {v} // ({w} % 3 + 1) % -5
    tf.where({v} > {w}, {v}, {i})
    tf.cumsum({v}, exclusive=True, reverse=True)
    tf.math.cumprod({v})
    tf.sort({v})
    tf.argsort({v} % 3, direction="DESCENDING", stable=True)
    tf.gather({v}, {w} % tf.size({v}))
    tf.tensor_scatter_nd_add({v}, ({w} % tf.size({v}))[:, None], {v})
    tf.tensor_scatter_nd_max({w}, ({v} % tf.size({v}))[:, None], {v})
    tf.math.unsorted_segment_min({v}, {w} % (tf.size({v}) + 1) - 1, tf.size({v}))
    tf.searchsorted(tf.sort({y}), {v}, side="right")
    tf.reduce_sum({v}[:, None] * {y}, 1)
    tf.reverse_sequence({v}[None], [{i} % (tf.size({v}) + 1)], 1)[0]
    ints(tf.sequence_mask({k}, tf.size({v}))) * {v}
    tf.bitwise.left_shift({v}, {w} % 32)
    tf.clip_by_value({v}, 3, {k} + 3)
""")

_INTEGERS = {
    "i": _lines("""
        digest({v})
        tf.reduce_prod({v})
        tf.reduce_max({v})
        tf.reduce_min({v})
        tf.reduce_mean({V} % 9 - 5)
        tf.argmax({V} % 3, output_type=tf.int32)
        {V}[{i} % tf.size({V})]
        {V}[-1]
        ints(tf.math.count_nonzero({v} % 2))
        tf.where({b}, {i}, {j})
        tf.truncatediv({i}, {k} + 2)
        (tf.size({v}) - 3) // 2 * (tf.size({y}) % -3)
        ints(floats(tf.size({v})) * 0.7)
        ints(tf.size({v}) / 3 * 3)
        digest({t})
    """),
    "k": ["{i} % 4", "tf.minimum(tf.size({v}), 4)", "tf.maximum(3 - {k}, 0)"],
    "b": _lines("""
        {i} < {j}
        tf.reduce_all({v} > 2)
        tf.reduce_any(tf.equal({v} % 3, 0))
        tf.equal(tf.size({v}), tf.size({y}))
        tf.size({v}) % 2 < 1
    """),
    "v": UPDATES
    + _lines("""
        {v}[1:]
        {v}[:-1]
        {v}[-2:]
        {v}[:3]
        {v}[::2]
        {v}[-2::-2]
        {v}[: tf.size({v}) // 2]
        {v}[1:] - {v}[:-1]
        tf.concat([{v}, {y}], 0)
        tf.tile({v}, [2])
        tf.range(1, tf.size({v}) + 1, 2)
        tf.range({k} % 2, {i} % 5 + 1)
        tf.range(tf.reduce_sum(ints({v} > 3)), -1, -2)
        tf.boolean_mask({v}, {w} % 2 > 0)
        ints(tf.where({v} > 4)[:, 0])
        tf.unique({v} % 4).y
        tf.unique({v} % 4).idx
        tf.math.top_k({V} % 3, 1).indices
        tf.math.bincount({v} % 3, minlength=3, maxlength=3)
        tf.scatter_nd(({w} % 3)[:, None], {v}, [3])
        tf.pad({V}, [[1, 1]], "SYMMETRIC")
        tf.reshape({t}, [-1])
        tf.reduce_max({t}, 0)
        tf.reduce_sum({t}, 1)
        tf.linalg.diag_part({t})
    """),
    "t": _lines("""
        {v}[:, None] - {y}
        tf.stack([{v}, {w}], 1)
        tf.one_hot({v} % 4 - 1, 2, dtype=tf.int32)
        tf.transpose({t})
        {t}[1:, ::-1]
        tf.matmul({t}, {t}, transpose_b=True)
        tf.linalg.band_part({t}, 0, -1)
        tf.concat([{t}, {t} + 1], 1)
        tf.cumsum({t}, 1)
        tf.gather({t}, tf.argsort({t}, stable=True), batch_dims=1)
    """),
}

_FLOATS = {
    "i": _lines("""
        digest({f})
        digest({f})
        digest({f})
        digest({f} >= {g})
        digest(ints(tf.clip_by_value({o}, -1e9, 1e9)))
        tf.argmin({O}, output_type=tf.int32)
        digest(tf.math.top_k({O}, tf.size({O})).indices)
        digest(tf.searchsorted(tf.sort({O}), {o}))
        digest(tf.raw_ops.Bucketize(input={f}, boundaries=[-1, 0, 0.3, 3]))
        digest(tf.histogram_fixed_width({h}, [-1.5, 1.5], 6))
        digest(tf.math.in_top_k([0], tf.concat([{f}, [{c}]], 0)[None], 2))
    """),
    "b": ["tf.reduce_any({f} / {c} * {c} < {f})", "tf.reduce_max({f}) > {c}"],
    "c": ["tf.reduce_max({f})", "tf.reduce_min({f})", "tf.reduce_mean({h})"],
    "f": _lines("""
        {f} * {c} + {g}
        {f} + {c} - {g}
        {f} / {c}
        {c} / {f} / {g}
        {f} // {c}
        {f} % {g}
        tf.truncatemod({f}, {c})
        tf.floor({f} * {c} / {c})
        tf.round({f} / 2)
        tf.math.ceil({f} * 10)
        tf.sign({f}) * tf.square({g})
        tf.math.divide_no_nan({f}, {g})
        tf.math.multiply_no_nan({f}, {g})
        tf.math.xdivy({f}, {g})
        tf.math.squared_difference({f}, {g})
        tf.maximum({f}, {g})
        tf.minimum({f}, {c})
        tf.clip_by_value({f}, -1.0, 2.0)
        tf.nn.relu({f})
        tf.nn.relu6({f})
        tf.nn.leaky_relu({f}, 0.3)
        tf.nn.softsign({f})
        tf.where({f} < {g}, {f}, {c})
        {f} * floats({g} > 0)
        floats(tf.cast({f}, tf.float16) * 3)
        floats(tf.cast({f}, tf.bfloat16) / 3)
        floats(tf.cast({f}, tf.float64) / 3)
        floats({v} % 50) / {c}
        tf.sort({o})
        tf.cumsum({h})
        tf.boolean_mask({f}, tf.math.is_finite({g}))
        tf.concat([{f}[1:], {g}], 0)
        tf.linspace(0.0, {c}, 4)
        tf.math.unsorted_segment_max({o}, tf.range(tf.size({o})) % 2, 3)
        tf.math.unsorted_segment_mean({h}, tf.range(tf.size({h})) % 2, 3)
        tf.nn.max_pool1d({O}[None, :, None], 2, 2, "SAME")[0, :, 0]
        tf.nn.avg_pool1d({h}[None, :, None], 3, 2, "SAME")[0, :, 0]
        tf.quantization.fake_quant_with_min_max_args({o}, -3, 4, 3)
    """),
}

_RANDOM = {
    "i": ["random.stateless_uniform([], {s}, 0, {k} + 1, tf.int32)", "digest({v})"],
    "s": ["random.fold_in({s}, {i})", "random.split({s}, 2)[1]"],
    "v": _lines("""
        random.stateless_uniform(tf.shape({v}), {s}, -9, 9, tf.int32)
        ints(random.stateless_uniform([2, tf.size({v})], {s})[1] * 10)
        ints(random.stateless_uniform([5], {s}) * 10)
        random.experimental.stateless_shuffle({v}, {s})
        ints(tf.nn.experimental.stateless_dropout(floats({v} % 9), 0.4, {s}))
        ints(random.stateless_categorical({h}[None], 3, {s})[0])
    """),
}

_DATASETS = {
    "i": _lines("""
        {d}.reduce(a, lambda r, n: 3 * r + n)
        {D}.reduce(a, lambda r, n: 3 * r + digest(n))
        {d}.concatenate(Dataset.from_tensors({i})).take(1).get_single_element()
    """),
    "d": _lines("""
        {d}.map(lambda n: n * 2 + {i})
        {d}.filter(lambda n: tf.not_equal(n % 3, {k}))
        {d}.take(longs({k}) - 1)
        {d}.skip(longs({k}))
        {d}.repeat(2)
        {d}.repeat(longs({k}))
        {d}.repeat().take(5)
        {d}.shard(2, 1)
        {d}.shuffle(3, seed=5)
        {d}.shuffle(9, seed=1, reshuffle_each_iteration=False)
        {d}.concatenate({e})
        {d}.take_while(lambda n: tf.not_equal(n % 4, {k}))
        {d}.scan({i}, lambda r, n: (r + n, r))
        {d}.enumerate(1).map(lambda at, n: ints(at) * n)
        {d}.flat_map(lambda n: Dataset.from_tensors(n).repeat(2))
        Dataset.zip({d}, {e}).map(lambda p, q: p - 2 * q)
        Dataset.range(longs({k})).map(ints)
        Dataset.from_tensor_slices({v})
        {D}.unbatch()
        {D}.map(digest)
    """),
    "D": _lines("""
        {d}.batch(3)
        {d}.batch(2, drop_remainder=True)
        {D}.map(lambda n: n[1:] - tf.reduce_min(n))
        {D}.filter(lambda n: tf.size(n) > 1)
        {D}.padded_batch(2, padding_values=7).map(lambda n: tf.reduce_sum(n, 0))
        {D}.repeat(2).skip(1)
    """),
}

TOPICS = {
    "integers": _INTEGERS,
    "floats": _FLOATS,
    "random": _RANDOM,
    "datasets": _DATASETS,
}

_UNARY = """
    exp expm1 log log1p sqrt rsqrt reciprocal sigmoid log_sigmoid tanh softplus sinh
    cosh asin acos atan asinh acosh atanh erf erfc erfinv ndtri lgamma digamma
    bessel_i0e bessel_i1e l2_normalize softmax log_softmax reduce_logsumexp
    reduce_sum reduce_mean reduce_prod reduce_std reduce_euclidean_norm cumsum cumprod
"""
_BINARY = "pow atan2 xlogy xlog1py igamma igammac"

# These get a field itself: rounding before a pole or a cancellation would grow.
# Whether a NaN survives `cumulative_logsumexp` depends on Eigen's order of operands.
INEXACT = [
    *(f"tf.math.{name}({{u}})" for name in _UNARY.split()),
    *(f"tf.math.{name}({{u}}[:, None], {{u}})" for name in _BINARY.split()),
    *_lines("""
        tf.nn.elu({u}) + tf.nn.selu({u}) + tf.nn.gelu({u})
        tf.math.cumulative_logsumexp(tf.where(tf.math.is_nan({u}), 1.0, {u}))
        tf.clip_by_norm({u}, 2.0)
        tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like({u}), {u})
        tf.nn.sparse_softmax_cross_entropy_with_logits([0], {h}[None])
        tf.linalg.matvec({u}[:, None] * {u}, {u})
        tf.image.resize({h}[:, None, None], [3, 1])
        random.stateless_normal(tf.shape({v}), {s})
        random.stateless_normal([7], {s})
        random.stateless_truncated_normal([7], {s})
        random.stateless_truncated_normal(tf.shape({v}), {s})
    """),
]

# Functions of `p`, to be differentiated. The kinked ones come first, where it is exact.
KINKED = _lines("""
    tf.nn.relu(p)
    tf.abs(p) * p[::-1]
    tf.maximum(p, p[::-1])
    p * tf.reduce_max(p)
    tf.clip_by_value(p, -1.0, 0.5)
    tf.where(p > 0, p, p * p)
    tf.sort(p)
    tf.gather(p, {V} % tf.size(p))
    tf.concat([p[1:], p[::2]], 0)
    tf.pad(tf.boolean_mask(p, p > 0), [[0, 1]])
    tf.math.cumprod(p, exclusive=True)
    tf.math.unsorted_segment_max(p, tf.range(tf.size(p)) * 0, 1)
    tf.nn.max_pool1d(p[None, :, None], 2, 2, "SAME")[0, :, 0]
    tf.nn.avg_pool1d(p[None, :, None], 3, 2, "SAME")[0, :, 0]
    tf.nn.conv1d(p[None, :, None], [[[1.0]], [[-2.0]]], 1, "SAME")[0, :, 0]
""")
SMOOTH = _lines("""
    tf.tanh(p) * p[::-1]
    tf.nn.softmax(p)
    p - tf.reduce_mean(p)
    p / (1 + tf.reduce_sum(p * p))
    tf.sin(tf.cumsum(p))
    p * tf.reduce_prod(tf.cos(p))
    tf.linalg.matvec(tf.sigmoid(p[:, None] - p), p) / 4
    tf.tensor_scatter_nd_add(p, [[0]], [p[-1]])
    tf.scan(lambda r, n: tf.tanh(r) + n, p)
""")
