"""Small programs that the rules must cover, by family."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax, random
from jax.scipy import special

from tests.passes.padding.oracle import B, T, floats, ints, with_gradient

X, XT = floats(B, 3), floats(B, T, 2)
TABLE = np.arange(24, dtype=np.float32).reshape(8, 3)


def available(names):
    return [getattr(lax, name) for name in names.split() if hasattr(lax, name)]


def elementwise(x, i):
    unary = available("""
        abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e
        cbrt ceil cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor
        is_finite lgamma log log1p log2 log2p1 logistic neg one_minus_square round rsqrt
        sign sin sinh sinpi sqrt square stop_gradient optimization_barrier tan tanh
        tanpi
    """)
    binary = available("add atan2 atan2pi div max min mul nextafter pow rem sub")
    integer = available("""
        bitwise_and bitwise_or bitwise_xor eq ge gt le lt mulhi ne shift_left
        shift_right_arithmetic shift_right_logical
    """)
    z = lax.conj(lax.complex(x, x))
    return (
        [f(x) for f in unary],
        [f(x, x[:, ::-1]) for f in binary],
        [f(i, i[:, ::-1]) for f in integer],
        [f(x, x, x) for f in available("clamp fma fmuladd")],
        [lax.clz(i), lax.population_count(i), ~i, x**3, z.real, z.imag, jnp.copy(x)],
        lax.bitcast_convert_type(x, np.uint8),
        lax.reduce_precision(x, 5, 10),
        special.polygamma(1, jnp.abs(x) + 1),
        ad_checkpoint.checkpoint_name(jax.device_put(x), "x"),
        jnp.searchsorted(TABLE[:, 0], x, method="compare_all"),
        jnp.searchsorted(TABLE[:, 0], x, side="right", method="compare_all"),
    )


def special_functions(x):
    a = jnp.abs(x) + 1
    gamma = jax.grad(lambda a: lax.igamma(a, a).sum())(a)
    return gamma, lax.igammac(a, a), special.betainc(a, a, 1 / a), lax.zeta(a + 1, a)


def conv(x, w, stride=1, border="SAME", **options):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(
        x, w, [stride], border, dimension_numbers=numbers, **options
    )


def pool(x, initial, operation, window, stride, border):
    return lax.reduce_window(
        x, initial, operation, (1, window, 1), (1, stride, 1), border
    )


def both_gradients(fn):
    return with_gradient(lambda pair: fn(*pair))


def halve_until_small(row):
    # Never ends on NaN.
    return lax.while_loop(lambda r: ~(jnp.abs(r).max() < 0.1), lambda r: r / 2, row)


def recur(x, reverse):
    def step(h, row):
        h = jnp.tanh(h + row)
        return h, h.sum()

    return lax.scan(step, jnp.zeros(x.shape[1:]), x, reverse=reverse)


@jax.custom_vjp
def centre_gradient(x):
    return x


centre_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))


def matrices(x):
    a = x[:, :, None] * x[:, None] + 2 * jnp.eye(3)
    return (
        jnp.linalg.cholesky(a),
        jnp.linalg.solve(a, x[..., None]),
        jnp.linalg.slogdet(a)[1],
        jnp.linalg.eigvalsh(a),
        jnp.linalg.svd(a, compute_uv=False),
        jnp.linalg.qr(a),
        jnp.linalg.solve(a.mean(0), x.T),
        jnp.fft.rfft(x),
    )


def decompositions(x):
    a = x[:, :, None] * x[:, None] + jnp.eye(3)
    return (
        lax.linalg.eig(a, compute_left_eigenvectors=False)[0],
        lax.linalg.schur(a),
        lax.linalg.tridiagonal(a),
        lax.linalg.householder_product(*lax.linalg.hessenberg(a)),
        lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(a)[1], 3),
        lax.linalg.tridiagonal_solve(0 * x, x + 9, 0 * x, a),
    )


def keys(x, i):
    key = random.key(1)
    each = random.split(key, x.shape[0])
    return (
        each,
        random.split(key, x.shape[:2]),
        random.bits(key, x.shape, np.uint8),
        random.normal(key, x.shape),
        random.bernoulli(key, 0.5, (2, x.shape[0])),
        random.categorical(key, x),
        jax.vmap(lambda k: random.uniform(k, x.shape[1:]))(random.clone(each)),
        jax.vmap(random.fold_in)(jax.vmap(random.key)(i), i),
        random.wrap_key_data(random.key_data(each))[::-1],
        jnp.concatenate([each, each])[1:],
    )


# Differentiated with respect to the first argument, which is padded.
DIFFERENTIABLE = {
    "reductions": (
        lambda x: [x.sum(), x.max(0), x.min(1), x.mean((0, 1)), x.var(0), x.argmax(0)],
        XT,
    ),
    "softmax": (lambda x: [jax.nn.softmax(x, 0), special.logsumexp(x)], X),
    "dots": (lambda x: [x @ x.T, x.T @ x, x @ TABLE.T, jnp.trace(x @ x.T)], X),
    "einsum": (lambda x: jnp.einsum("btd,bsd,bse->bte", x, x, x) / 9, XT),
    "cumulative": (lambda x: [x.cumsum(0), lax.cumsum(x, 1, reverse=True)], XT),
    "sort": (lambda x: [jnp.sort(x, 0), jnp.sort(x, 1), lax.top_k(x.T, 1)], X),
    "merge": (lambda x: [x.reshape(-1, 2), x.ravel(), x.reshape(x.shape[0], -1)], XT),
    "unmerge": (
        lambda x: [
            x.reshape(x.shape[::-1]),
            x.reshape(2, 1, -1),
            x[:, None].squeeze(1),
        ],
        XT,
    ),
    "concatenate": (
        lambda x: [jnp.concatenate([x, TABLE, x, x[1:]]), jnp.hstack([x, x])],
        X,
    ),
    "stack": (
        lambda x: [jnp.stack([x, x], 1), jnp.unstack(x, axis=1), jnp.tile(x, (2, 2))],
        X,
    ),
    "slices": (lambda x: [x[1:], x[:-1], x[-1], x[::2], x[::-1], x[:, -1], x[:2]], XT),
    "halves": (
        lambda x: [
            lax.split(x, (x.shape[0] // 2, x.shape[0] - x.shape[0] // 2)),
            lax.slice_in_dim(x, x.shape[0] - 1, x.shape[0]),
            x + jnp.asarray(TABLE)[: x.shape[0]],
        ],
        X,
    ),
    "pad": (
        lambda x: [
            jnp.pad(x, 1, constant_values=7),
            lax.pad(x, np.float32(2), [(2, -1, 1), (0, 0, 0)]),
            jnp.pad(x, [(8 - x.shape[0], 0), (0, 0)]),
            jnp.roll(x, 2, 0),
        ],
        X,
    ),
    "dynamic slices": (
        lambda x, i: [
            lax.dynamic_slice_in_dim(x, i[0] + 3, 1),
            lax.dynamic_slice_in_dim(jnp.asarray(TABLE), i[0] + 5, x.shape[0]) * x,
            lax.dynamic_update_slice_in_dim(x, TABLE[:1], i[0] + 3, 0),
            lax.dynamic_update_slice_in_dim(jnp.asarray(TABLE), x, i[0] + 5, 0),
        ],
        X,
        ints(B),
    ),
    "gathers": (
        lambda x, i: [
            x[3 * i - 1],
            x.at[3 * i].get(mode="fill", fill_value=5),
            jnp.take(x, (3 * i).astype(np.uint8), 0, mode="clip"),
            jnp.take_along_axis(x, i[:, None], 1),
            x[jnp.arange(x.shape[0]), i],
        ],
        X,
        ints(B),
    ),
    "scatters": (
        lambda x, i: [
            jax.ops.segment_sum(x, i, 3),
            x.at[3 * i].add(x, mode="clip"),
            x.at[3 * i].subtract(x),
            jnp.zeros((3, 3)).at[i].max(x).at[i].min(x / 2),
            x.at[1:].set(x[:-1]),
            x.at[1:].add(x[:-1]),
            jnp.asarray(TABLE).at[1 : x.shape[0] + 1].set(x),
        ],
        X,
        ints(B),
    ),
    "pooling": (
        lambda x: [
            pool(x, -np.inf, lax.max, 3, 2, "SAME"),
            pool(x, np.inf, lax.min, 2, 1, "SAME"),
            pool(x, -np.inf, lax.max, 1, 2, "VALID"),
            pool(x, 0.0, lax.add, 3, 1, "SAME"),
        ],
        XT,
    ),
    "cond": (
        lambda x: lax.cond(x.sum() > 0, lambda: x - x.mean(), lambda: x * x.max()),
        X,
    ),
    "diagonal": (lambda x: jnp.diagonal(x @ x.T), X),
    "scan over rows": (lambda x: [recur(x, False), recur(x, True)], XT),
    "scan over columns": (lambda x: recur(x.T, False), X),
    "remat": (jax.checkpoint(lambda x: jnp.sin(x - x.mean(0))), X),
    "custom derivatives": (lambda x: jax.nn.relu(centre_gradient(x)), X),
}

OTHERS = {
    "elementwise": (elementwise, X, ints(B, 3)),
    "special functions": (special_functions, floats(B)),
    "integer reductions": (
        lambda i: [
            (i - 5).max(0),
            (i + 5).argmin(0),
            (i + 1).prod(0),
            (i < 3).all(0),
            (i > 2).any(0),
            (i > 2).max(0),
            lax.reduce_xor(i, [0]),
            lax.reduce_and(i + 4, [0]),
            lax.reduce(i, 0, lambda a, b: a + b + 0, [0]),
            jnp.argsort(i, 0, descending=True),
        ],
        ints(B, 3),
    ),
    "reverse cumulative": (
        lambda x: [
            f(x, reverse=True) for f in available("cummax cummin cumprod cumlogsumexp")
        ],
        X,
    ),
    "statistics": (lambda x: [jnp.median(x, 0), x.std(ddof=1), x[1:].mean()], X),
    "made": (
        lambda x: [jnp.eye(x.shape[0]), jnp.empty(x.shape)[:, :0], jnp.tril(x @ x.T)],
        X,
    ),
    "integer scatters": (
        lambda i: [
            jnp.bincount(i, length=3),
            jnp.full(4, 2).at[i].mul(3),
            jnp.zeros(4, int).at[i].set(i + 1),
            jax.grad(lambda i: 1.0, allow_int=True)(i.sum()),
        ],
        ints(B),
    ),
    "embedding": (with_gradient(lambda w, i: w[i]), floats(8, 3), ints(B, T)),
    "convolutions": (
        lambda x, w: both_gradients(
            lambda x, w: [
                conv(x, w),
                conv(x, w, border=[(4, 0)], rhs_dilation=[2]),
                conv(x, w, border=[(2, 2)], lhs_dilation=[2]),
                conv(x, w[:, :1], feature_group_count=2),
            ]
        )((x, w)),
        XT,
        floats(3, 2, 2),
    ),
    "strided windows": (
        lambda x, w: [
            conv(x, w, 2),
            conv(x, w, 3, [(1, 1)]),
            pool(x, 0.0, lax.add, 2, 2, "VALID"),
            jax.jvp(lambda x: pool(x, -np.inf, lax.max, 3, 2, "SAME"), [x], [x * x]),
            lax.reduce_window(x, np.float32(1), lax.mul, (1, 1, 2), (1, 1, 1), "VALID"),
        ],
        XT,
        floats(3, 2, 2),
    ),
    "while": (
        lambda x: [
            halve_until_small(x),
            jax.vmap(halve_until_small)(x),
            lax.map(halve_until_small, x),
            lax.fori_loop(0, x.shape[0], lambda i, total: total + x[i], x[0]),
        ],
        X,
    ),
    "matrices": (matrices, X),
    "decompositions": (decompositions, X),
    "gamma": (lambda x: random.gamma(random.key(0), jnp.abs(x.T) + 1), X),
    "jitted constant": (jax.jit(lambda x: (x @ TABLE.T).mean(0)), X),
    "searches": (
        lambda x: [jnp.histogram(x, 4), jnp.nonzero(x > 0, size=3), centre_gradient(x)],
        X,
    ),
    "keys": (keys, XT, ints(B)),
}

PROGRAMS = OTHERS | {
    name: (with_gradient(fn), *specs) for name, (fn, *specs) in DIFFERENTIABLE.items()
}
