"""`trace_axes` on functions written by hand. Each expected role is read off the function's own formula."""

import functools
import inspect
import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy import special
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from adablock_optax import Elementwise, Lookup, Matrix

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def abstract(shapes):
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, jnp.float32), shapes, is_leaf=lambda s: isinstance(s, tuple))


def roles(f, **shapes):
    """The roles in `f(x, **params)`, with x shaped [6, 8]. Its result feeds one more layer, so none is a head."""

    def loss(params, x):
        return jnp.sum(f(x, **params["own"]).reshape(-1, 1) @ params["last"])

    axes = ab.trace_axes(loss, abstract({"own": shapes, "last": (1, 2)}), abstract((6, 8)))
    return {name: axes[f"own/{name}"] for name in shapes}


def tokens(x):
    return x[:, 0].astype(int)


@jax.custom_vjp
def quantized_dot(x, w):
    return x @ lax.stop_gradient(jnp.round(w * 127).astype(jnp.int8)).astype(x.dtype)


quantized_dot.defvjp(lambda x, w: (quantized_dot(x, w), (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


@jax.custom_jvp
def clipped(w):
    return jnp.clip(w, -1, 1)


clipped.defjvp(lambda primals, tangents: (clipped(*primals), tangents[0]))


@jax.custom_jvp
def binarized(w):
    return jnp.where(w > 0, 1.0, -1.0)


binarized.defjvp(lambda primals, tangents: (binarized(*primals), tangents[0]))


def spectral_norm(x, w):
    u = lax.stop_gradient(jnp.ones((1, 4)) @ w.T)
    return x @ (w / (u @ w @ jnp.ones((4, 1)))[0, 0])


KERNELS = {
    "plain": lambda x, w: x @ w,
    "on the left": lambda x, w: w.T @ x.T,
    "cast and scaled": lambda x, w: x.astype(jnp.bfloat16) @ (w * 0.5 / x.size).astype(jnp.bfloat16),
    "scaled by the data": lambda x, w: x @ (w * x.mean()),
    "standardized": lambda x, w: x @ ((w - w.mean(0)) * lax.rsqrt(w.var(0) + 1e-5)),
    "masked by an argument": lambda x, w: x @ jnp.where(x.T[:, :4] > 0, w, 0),
    "added to a frozen weight": lambda x, w: jnp.tanh(x @ np.eye(8)) @ (x.T[:, :4] + w),
    "noisy": lambda x, w: x @ (w + jax.random.normal(jax.random.key(tokens(x)[0]), w.shape)),
    "straight through": lambda x, w: x @ (w + lax.stop_gradient(jnp.round(w) - w)),
    "split and merged": lambda x, w: x @ w.reshape(2, 4, 2, 2).reshape(32).reshape(8, 4),
    "in heads": lambda x, w: jnp.einsum("bhd,hdo->bo", x.reshape(6, 2, 4), w.reshape(2, 4, 4)),
    "sliced": lambda x, w: x @ w[:, :2] * (x[:, :4] @ w[::2, 2:]),
    "split": lambda x, w: sum(x @ half for half in jnp.split(w, 2, axis=1)),
    "padded and reversed": lambda x, w: x @ jnp.pad(w, ((0, 0), (1, 1)))[::-1],
    "permuted": lambda x, w: x @ w[:, np.array([2, 0, 3, 1])],
    "repeated": lambda x, w: x @ jnp.tile(jnp.repeat(w, 2, axis=1), (1, 2)),
    "with a row cleared": lambda x, w: x @ w.at[np.array([0, 3])].set(0),
    "broadcast over the batch": lambda x, w: jnp.einsum("bi,bio->bo", x, jnp.broadcast_to(w, (6, 8, 4))),
    "vmap": lambda x, w: jax.vmap(lambda row: row @ w)(x),
    "jit and remat": lambda x, w: jax.jit(jax.checkpoint(lambda x, w: x @ checkpoint_name(w, "w")))(x, w),
    "barrier": lambda x, w: jnp.matmul(*lax.optimization_barrier((x, jax.device_put(w.copy())))),
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x[:, :4]),
    "chosen by cond": lambda x, w: x @ lax.cond(x[0, 0] > 0, lambda: 2 * w, lambda: w),
    "while": lambda x, w: lax.while_loop(lambda h: h.sum() < 9, lambda h: jnp.tile(h @ w, 2), x),
    "carried by scan": lambda x, w: lax.scan(lambda w, row: (w, row @ w), w, x)[1],
    "custom_vjp": quantized_dot,
    "custom_jvp": lambda x, w: x @ clipped(w),
    "with penalties": lambda x, w: x @ w + jnp.sum(w**2) + jnp.vdot(w, w) + jnp.sum(w.T @ w),
    "with its singular values": lambda x, w: x @ w + jnp.linalg.norm(w, 2),
    "with a dead use": lambda x, w: [x[:, :4] @ w.T, x @ w][1],
    "spectral norm": spectral_norm,
    "binarized": lambda x, w: x @ binarized(w),
    "its gradient": lambda x, w: jax.grad(lambda x: jnp.tanh(x @ w).sum())(x),
    "its Hessian": lambda x, w: jax.vmap(jax.hessian(jax.jit(lambda row: jnp.tanh(row @ w).sum())))(x),
    "its Jacobian": lambda x, w: jax.jacfwd(lambda row: row @ w)(x[0]),
    "data that is closed over": lambda x, w: np.ones((3, 8), np.float32) @ w,
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_found_whichever_way_round_it_is_stored(name):
    assert roles(KERNELS[name], w=(8, 4)) == {"w": Matrix(0, 1)}
    assert roles(lambda x, w: KERNELS[name](x, w.T), w=(4, 8)) == {"w": Matrix(1, 0)}


def scanned(x, w):
    return lax.scan(lambda h, layer: (h @ layer, None), x, w)[0]


STACKS = {
    "scan": scanned,
    "indexed": lambda x, w: x @ w[0] @ w[1] @ w[-1],
    "unstacked": lambda x, w: sum(x @ layer for layer in w),
    "fori_loop": lambda x, w: lax.fori_loop(0, 3, lambda index, h: h @ w[index], x),
    "scan of scans": lambda x, w: lax.scan(lambda h, ws: (scanned(h, ws), None), x, w.reshape(3, 1, 8, 8))[0],
    "made by scan": lambda x, w: scanned(x, lax.map(jnp.tanh, w)),
    "batched": lambda x, w: jax.vmap(jnp.matmul)(x.reshape(3, 2, 8), w),
    "gathered experts": lambda x, w: jnp.einsum("bi,bio->bo", x, w[tokens(x)]),
    "top two experts": lambda x, w: jnp.einsum("bi,bkio->bko", x, w[lax.top_k(x[:, :3], 2)[1]]),
    "one expert": lambda x, w: x @ w[tokens(x)[0]],
    "one-hot experts": lambda x, w: jnp.einsum("bi,bio->bo", x, jnp.tensordot(jax.nn.one_hot(tokens(x), 3), w, 1)),
    "ragged": lambda x, w: lax.ragged_dot(x, w, tokens(x)[:3]),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_is_found_on_any_axis(name):
    assert roles(STACKS[name], w=(3, 8, 8)) == {"w": Matrix(1, 2, 0)}
    assert roles(lambda x, w: STACKS[name](x, jnp.moveaxis(w, 1, 0)), w=(8, 3, 8)) == {"w": Matrix(0, 2, 1)}


def fused(x, w):
    return jnp.einsum("bd,sde->sbe", x, w)


def side_by_side(w):
    return w.transpose(1, 0, 2).reshape(8, 12)


def pointwise(x, kernel):
    return lax.conv_general_dilated(x[None], kernel[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))[0]


FUSED = {
    "the weights indexed": lambda x, w: [x @ w[index] for index in range(3)],
    "the weights split": lambda x, w: [(x @ part)[0] for part in jnp.split(w, 3)],
    "the weights joined and sliced": lambda x, w: [x @ side_by_side(w)[:, at : at + 4] for at in (0, 4, 8)],
    "the weights stacked and split": lambda x, w: [x @ part for part in jnp.split(w.reshape(24, 4), 3)],
    "the result unpacked": fused,
    "the result indexed": lambda x, w: [(fused(x, w) + 1)[index] for index in range(3)],
    "the result unstacked": lambda x, w: jnp.unstack(jnp.einsum("bd,sde->bes", x, w), axis=-1),
    "the result split": lambda x, w: jnp.split(fused(x, w), 3),
    "the result joined and split": lambda x, w: jnp.split(x @ side_by_side(w), 3, axis=-1),
    "the result indexed by a counter": lambda x, w: [fused(x, w)[index] for index in jnp.arange(3)],
    "matmul": lambda x, w: x @ w,
    "vmap": lambda x, w: jax.vmap(lambda own: x @ own)(w),
    "a convolution": lambda x, w: jnp.split(pointwise(x, side_by_side(w)), 3, axis=-1),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_query_key_and_value_are_three_matrices_however_they_are_spelled(name):
    def attention(x, w):
        q, k, v = (part.reshape(6, 4) for part in FUSED[name](x, w))
        return jax.nn.softmax(q @ k.T) @ v

    assert roles(attention, w=(3, 8, 4)) == {"w": Matrix(1, 2, 0)}


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda heads: jnp.concatenate([-heads[..., 2:], heads[..., :2]], axis=-1),  # As rotary positions do.
        lambda heads: heads.reshape(6, 2, 2, 2)[..., 0],
        lambda heads: heads.reshape(6, 8)[:, ::2],
        lambda heads: jnp.repeat(heads, 2, axis=1)[0],
    ],
)
def test_heads_that_are_not_taken_apart_stay_outputs(rearrange):
    assert roles(lambda x, w: rearrange(jnp.einsum("bd,dhf->bhf", x, w)), w=(8, 2, 4)) == {"w": Matrix(0, (1, 2))}


def attend(x, queries, k):
    return jax.nn.softmax(queries @ (x @ k).T / 2) @ x


LEARNED_QUERIES = {
    "plain": lambda x, z, q, k: attend(x, z @ q, k),
    "keys first": lambda x, z, q, k: jax.nn.softmax((x @ k) @ (z @ q).T, axis=0).T @ x,
    "normed": lambda x, z, q, k: attend(x, jax.nn.standardize(z) @ q + 1, k),
    "with positions": lambda x, z, q, k: attend(x, z @ q + np.ones((len(z), 12), np.float32), k),
    "one query": lambda x, z, q, k: attend(x, z[0] @ q, k),
    "for each example": lambda x, z, q, k: attend(x, jnp.broadcast_to(z, (2, *z.shape)) @ q, k),
    "in heads": lambda x, z, q, k: jax.nn.dot_product_attention(
        (z @ q).reshape(-1, 3, 4), *[(x @ k).reshape(6, 3, 4)] * 2
    ),
}


@pytest.mark.parametrize("name", LEARNED_QUERIES)
@pytest.mark.parametrize("latents", [(5, 16), (20, 4)], ids=["few and wide", "shaped like a low rank"])
def test_the_layer_that_maps_learned_queries_takes_them_as_its_inputs(name, latents):
    found = roles(LEARNED_QUERIES[name], z=latents, q=(latents[1], 12), k=(8, 12))
    assert found["q"] == found["k"] == Matrix(0, 1)


def test_learned_queries_with_no_softmax_could_be_a_factored_layer():
    with pytest.warns(UserWarning, match="'own/q' may map learned queries"):
        found = roles(lambda x, z, q, k: (z @ q) @ (x @ k).T, z=(5, 16), q=(16, 12), k=(8, 12))
    assert isinstance(found["q"], ab.Unclear)


@pytest.mark.parametrize(
    ("layer", "rank"),
    [
        (lambda h, a, b: h @ (a @ b), 2),
        (lambda h, a, b: h @ (np.ones((8, 4), np.float32) + a @ b), 6),
        (lambda h, a, b: jax.nn.softmax(h @ (a @ b)), 2),
        (lambda h, a, b: jax.nn.softmax(h @ h.T) @ (h @ (a @ b)), 2),
        (lambda h, a, b: jax.nn.relu(h @ (a @ b)).max(0), 2),
    ],
    ids=["low rank", "merged", "a classifier", "attention's values", "pooled"],
)
def test_factors_after_a_hidden_layer_are_not_taken_for_queries(layer, rank):
    found = roles(lambda x, w, a, b: layer(jnp.tanh(x @ w), a, b), w=(8, 8), a=(8, rank), b=(rank, 4))
    assert found == dict.fromkeys("wab", Matrix(0, 1))


def elementwise_functions(module):
    """Those that give floats of an array's shape when it is each of their first one to four arguments."""

    def first_result(function, count, w):
        return jax.tree.leaves(function(*[w] * count))[0]

    def keeps_shapes(function):
        try:
            results = {shape: jax.eval_shape(function, abstract(shape)) for shape in [(2, 3, 5), (5,), ()]}
        except Exception:
            return False
        return all(x.shape == shape and jnp.issubdtype(x.dtype, jnp.inexact) for shape, x in results.items())

    names = {name for name in dir(module) if inspect.isfunction(inspect.unwrap(getattr(module, name)))}
    names |= {name for name in dir(module) if isinstance(getattr(module, name), jnp.ufunc)}
    for name in sorted(names - {"save", "savez", "load", "set_printoptions", "dot_product_attention"}):
        calls = [functools.partial(first_result, getattr(module, name), count) for count in (1, 2, 3, 4)]
        if call := next(filter(keeps_shapes, calls), None):
            yield name, call


CONSTANT_FUNCTIONS = {"empty_like", "ones_like", "zeros_like", "imag", "gammasgn"}
WITH_AN_INTEGER = {
    jnp: {"ldexp": lambda w: jnp.ldexp(w, 2)},
    special: {"polygamma": lambda w: special.polygamma(1, w), "bessel_jn": lambda w: special.bessel_jn(w, v=1)[1]},
}


@pytest.mark.parametrize(("module", "least"), [(jax.nn, 24), (jnp, 85), (special, 40)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.matrix
def test_every_elementwise_function_is_followed(module, least):
    functions = dict(elementwise_functions(module)) | WITH_AN_INTEGER.get(module, {})
    assert len(functions) >= least
    for name in functions.keys() - CONSTANT_FUNCTIONS:
        found = roles(lambda x, s, w, f=functions[name]: (x * f(s)) @ f(w), s=(8,), w=(8, 4))
        assert found == {"s": Elementwise(), "w": Matrix(0, 1)}, name


TABLES = {
    "indexed": lambda x, t: t[tokens(x)],
    "taken, and fed to a frozen layer": lambda x, t: jnp.take(t, tokens(x), axis=0) @ x.T,
    "one token": lambda x, t: t[tokens(x)[0]] @ x.T,
    "one-hot": lambda x, t: jax.nn.one_hot(tokens(x), 20) @ t,
    "positions": lambda x, t: x + t[jnp.arange(6)],
    "tied": lambda x, t: jnp.tanh(t[tokens(x)] * 8**0.5) @ t.T,
    "two towers": lambda x, t: t[tokens(x)] @ t[tokens(x) + 1].T,
    "tokens that are closed over": lambda x, t: t[np.array([1, 5])] @ np.ones((8, 2), np.float32),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_lookup_table(name):
    assert roles(TABLES[name], t=(20, 8)) == {"t": Lookup()}


@pytest.mark.parametrize(
    ("f", "shapes", "expected"),
    [
        (
            lambda x, s, b, w: (x * (1 + s) + b) @ w,
            [(8,), (6, 8), (8, 4)],
            [Elementwise(), Elementwise(), Matrix(0, 1)],
        ),
        (lambda x, s: (x * s) @ np.ones((8, 4), np.float32), [(8,)], [Elementwise()]),
        (lambda x, s: lax.scan(lambda h, s: (h * s, None), x, s)[0], [(3, 8)], [Elementwise(0)]),
        (lambda x, t: lax.scan(lambda h, t: (h + t[tokens(x)], None), x, t)[0], [(3, 20, 8)], [Lookup(0)]),
        (lambda x, s: jnp.einsum("bd,d->bd", x, s), [(8,)], [Elementwise()]),
        (lambda x, c, w: jnp.concatenate([c, x @ w]) @ w, [(2, 8), (8, 8)], [Elementwise(), Matrix(0, 1)]),
        (lambda x, g, v: x @ (g * v / jnp.linalg.norm(v, axis=0)), [(4,), (8, 4)], [Elementwise(), Matrix(0, 1)]),
        (lambda x, w: x @ w, [(8,)], [Matrix(0, ())]),
        (lambda x, w: jnp.einsum("bf,nhf->bnh", x, w), [(2, 5, 8)], [Matrix(2, (0, 1))]),
        (lambda x, w: jnp.einsum("bhd,dho->bo", x.reshape(6, 2, 4), w), [(4, 2, 5)], [Matrix((1, 0), 2)]),
        (lambda x, w: x @ w.reshape(8, 10), [(8, 2, 5)], [Matrix(0, (1, 2))]),
        (lambda x, a, b: x @ jnp.concatenate([a, b.T], 1), [(8, 2), (3, 8)], [Matrix(0, 1), Matrix(1, 0)]),
        (lambda x, a, b: scanned(x, jnp.stack([a, b.T])), [(8, 8), (8, 8)], [Matrix(0, 1), Matrix(1, 0)]),
        # Separate matrices, stored end to end along the outputs or along the inputs.
        (
            lambda x, w: jnp.einsum("bgi,igo->bgo", x.reshape(6, 2, 4), w.reshape(4, 2, 3)),
            [(4, 6)],
            [Matrix(0, 1, groups=(1, 2))],
        ),
        (lambda x, w: lax.ragged_dot(x, w.reshape(3, 8, 4), tokens(x)[:3]), [(24, 4)], [Matrix(0, 1, groups=(0, 3))]),
        (lambda x, s: x * special.multigammaln(s, 2), [(8,)], [Elementwise()]),
        # LoRA: applied in turn, merged, and merged in PyTorch's layout into a weight that is an argument.
        (lambda x, a, b: x @ a @ b, [(8, 2), (2, 4)], [Matrix(0, 1)] * 2),
        (lambda x, a, b: x @ (np.ones((8, 4), np.float32) + 2 * a @ b), [(8, 2), (2, 4)], [Matrix(0, 1)] * 2),
        (lambda x, a, b: x @ (x[:4] + b @ a).T, [(2, 8), (4, 2)], [Matrix(1, 0)] * 2),
        # Experts that all see every token look like heads, until the next layer keeps them apart too.
        (
            lambda x, up, down: jnp.einsum("beh,eho->beo", jax.nn.gelu(jnp.einsum("bi,eih->beh", x, up)), down),
            [(3, 8, 5), (3, 5, 8)],
            [Matrix(1, 2, 0)] * 2,
        ),
        # A cell's learned first state, and learned inputs.
        (
            lambda x, h, w: lax.scan(lambda h, row: (jnp.tanh(w @ h + row), None), h, x)[0],
            [(8,), (8, 8)],
            [Elementwise(), Matrix(1, 0)],
        ),
        (lambda x, z, w: jnp.tanh(z @ w.T), [(5, 8), (4, 8)], [Matrix(1, 0)] * 2),
        (lambda x, e, s: x.sum() * s + e.sum(), [(0, 3), ()], [Elementwise()] * 2),
    ],
)
def test_roles(f, shapes, expected):
    names = f.__code__.co_varnames[1 : f.__code__.co_argcount]
    assert roles(f, **dict(zip(names, shapes, strict=True))) == dict(zip(names, expected, strict=True))


@pytest.mark.parametrize("layout", ["HWIO", "OIHW", "IOHW", "OHWI", "WOIH"])
@pytest.mark.parametrize("kind", ["plain", "grouped", "depthwise", "transposed"])
def test_convolutions_in_every_layout(layout, kind):
    groups = {"grouped": 2, "depthwise": 4}.get(kind, 1)

    def convolve(x, w):
        image, numbers = x.reshape(1, 4, 3, 4), ("NHWC", layout, "NHWC")
        if kind == "transposed":
            return lax.conv_transpose(image, w, (2, 2), "SAME", dimension_numbers=numbers)
        return lax.conv_general_dilated(image, w, (1, 1), "SAME", None, None, numbers, groups)

    shape = tuple({"H": 3, "W": 2, "I": 4 // groups, "O": 8}[letter] for letter in layout)
    inputs, outputs = [layout.index(letter) for letter in "HWI"], layout.index("O")
    assert roles(convolve, w=shape) == {"w": Matrix(inputs, outputs, groups=(outputs, groups) * (groups > 1))}
    ensemble = roles(lambda x, w: jax.vmap(convolve)(jnp.stack([x] * 5), w), w=(5, *shape))["w"]
    assert [axis for axis in ensemble.inputs if (5, *shape)[axis] > 1] == [a + 1 for a in inputs if shape[a] > 1]
    assert (ensemble.outputs, ensemble.stack[0]) == ((outputs + 1,), 0)
    assert ensemble.groups == (outputs + 1, groups) * (groups > 1)


@pytest.mark.several_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_constraints_and_shard_map(kind):
    def sharded(x, w, experts):
        place = lax.with_sharding_constraint if kind == AxisType.Auto else jax.sharding.reshard

        @jax.shard_map(in_specs=(P(), P(None, "d"), P("d")), out_specs=P())
        def layers(x, w, experts):  # Each device has one of w's input columns, and one expert.
            return lax.psum(x @ lax.all_gather(w, "d", axis=1, tiled=True).T @ experts[0], "d")

        return layers(x, place(w, P(None, "d")), place(experts, P("d")))

    with jax.set_mesh(jax.make_mesh((8,), ("d",), (kind,))):
        assert roles(sharded, w=(4, 8), experts=(8, 4, 5)) == {"w": Matrix(1, 0), "experts": Matrix(1, 2, 0)}


@pytest.mark.parametrize(
    ("f", "shape", "reason"),
    [
        (lambda x, w: x, (8, 4), "is unused"),
        (lambda x, w: x @ lax.stop_gradient(w), (8, 4), "is unused"),
        (lambda x, w: x @ w @ w.T, (8, 4), r"conflicting ways: with inputs on axes \(0,\), and on \(1,\)"),
        (lambda x, w: x @ w.reshape(8, 4), (32,), "axis 0 holds both inputs and outputs"),
        (lambda x, w: x @ w.reshape(8, 6), (6, 8), "holds both inputs and outputs"),
        (lambda x, w: x @ jnp.cumsum(w, 0), (8, 4), "lost in the primitive `cumsum`"),
        (lambda x, w: x @ (w @ w.T), (8, 4), "multiplied by itself"),
        (lambda x, w: jnp.einsum("bgi,iog->bgo", x.reshape(6, 2, 4), w.reshape(4, 3, 2)), (4, 6), "interleaved"),
    ],
)
def test_an_unclear_leaf_is_named_with_the_reason_and_is_diagonal(f, shape, reason):
    with pytest.warns(UserWarning, match=f"'own/w' .*{reason}") as caught:
        found = roles(f, w=shape)
    assert len(caught) == 1
    description = ab.describe(abstract({"w": shape, "v": (8, 4)}), axes=found | {"v": Matrix(0, 1)}, muon=True)
    assert description.rows[1].rule == ab.Diagonal()
    assert re.search(reason, description.notes["w"])
    assert list(description.orthogonalized) == ["v"]


def test_the_head_is_what_no_other_layer_follows():
    def heads(f, **shapes):
        axes = ab.trace_axes(lambda params, x: f(x, **params), abstract(shapes), abstract((6, 8)))
        return [name for name, role in axes.items() if isinstance(role, Matrix) and role.head]

    def two_heads(x, a, b, c):
        return jnp.sum(jax.nn.log_softmax(x @ a @ b) * jax.nn.one_hot(tokens(x), 8)), {"value": x @ a @ c}

    square = dict.fromkeys("abc", (8, 8))
    assert heads(two_heads, **square) == ["b", "c"]
    assert heads(lambda x, a, b, c: (x @ a @ b) @ (x @ a @ c).T, **square) == ["b", "c"]  # A contrastive loss.
    assert heads(lambda x, a, b, c: jax.grad(lambda x: jnp.sum(jnp.tanh(x @ a @ b) @ c))(x), **square) == ["c"]
    assert heads(lambda x, a, b, c: lax.scan(lambda h, r: (r @ a + h @ b, h @ c), x[0], x)[1], **square) == ["c"]
    assert heads(lambda x, a, t: t[tokens(x)] @ a @ t.T, a=(8, 8), t=(20, 8)) == []
    assert heads(lambda x, a: x @ a @ np.ones((8, 3), np.float32), a=(8, 8)) == []  # The head is frozen.


def test_a_model_of_seven_billion_weights_is_traced_from_its_shapes():
    layer = {"qkv": (3, 4096, 32, 128), "o": (32, 128, 4096), "gate": (2, 11008, 4096), "down": (11008, 4096)}
    shapes = abstract({"wte": (32000, 4096), "layers": [layer | {"norm": (4096,)}] * 32, "head": (32000, 4096)})

    def loss(params, batch, *, causal):
        x = params["wte"][batch]
        for p in params["layers"]:
            q, k, v = jnp.einsum("btd,sdhf->sbthf", x * p["norm"] * lax.rsqrt(jnp.mean(x * x)), p["qkv"])
            x += jnp.einsum("bthf,hfd->btd", jax.nn.dot_product_attention(q, k, v, is_causal=causal), p["o"])
            x += (jax.nn.silu(x @ p["gate"][0].T) * (x @ p["gate"][1].T)) @ p["down"]
        return jnp.sum(x @ params["head"].T)

    axes = ab.trace_axes(loss, shapes, jax.ShapeDtypeStruct((8, 2048), jnp.int32), causal=True)
    own = {"qkv": Matrix(1, (2, 3), 0), "o": Matrix((0, 1), 2), "gate": Matrix(2, 1, 0), "down": Matrix(0, 1)}
    layers = {f"layers/{i}/{name}": role for i in range(32) for name, role in (own | {"norm": Elementwise()}).items()}
    assert axes == layers | {"wte": Lookup(), "head": Matrix(1, 0, head=True)}


AXES = ab.Axes({"é/w": Matrix(0, 2, 1, True, (2, 4)), "t": Lookup(), "s": Elementwise(0), "u": ab.Unclear("is unused")})


def test_axes_are_a_value_that_prints_saves_and_amends():
    copies = [eval(repr(AXES), vars(ab)), ab.Axes.from_json(AXES.to_json()), pickle.loads(pickle.dumps(AXES))]
    assert len({AXES, *copies, ab.Axes(dict(reversed(list(AXES.items()))))}) == 1
    amended = AXES | {"t": Elementwise()}
    assert (amended["t"], AXES["t"], len(amended)) == (Elementwise(), Lookup(), 4)
    assert amended != AXES
    assert ab.fan_in(4, axes=AXES) == ab.fan_in(4, axes=dict(AXES)) != ab.fan_in(4, axes=amended)
    saved = '{"w": {"role": "Matrix", "inputs": [1], "outputs": [0], "stack": [], "head": true}}'
    assert ab.Axes.from_json(saved) == {"w": Matrix(1, 0, head=True)}


def init_with(**axes):
    return ab.adablock_muon(0.1, axes=axes).init({"w": jnp.ones((4, 4))})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matrix((), 1), "`inputs` must name"),
        (lambda: Matrix(0, 0), "different axes"),
        (lambda: Matrix(0, "out"), "`outputs` must be an int"),
        (lambda: Matrix(0, 1, head="yes"), "`head`"),
        (lambda: Matrix(0, 1, groups=4), "`groups` must be one of the inputs or outputs, and a count"),
        (lambda: Matrix(0, 1, stack=2, groups=(2, 4)), "`groups` must be one of"),
        (lambda: init_with(w=Matrix(0, 1, groups=(1, 3))), "leaf 'w', which does not suit its shape"),
        (lambda: ab.fan_in(4, axes=[0, 1]), "`axes` must come from trace_axes"),
        (lambda: ab.Axes({"w": ab.Blocks(4, 0)}), "maps 'w' to Blocks"),
        (lambda: ab.Axes.from_json(""), "`text` is not JSON"),
        (lambda: ab.Axes.from_json("[]"), "`text` must hold a JSON object"),
        (lambda: ab.Axes.from_json('{"w": {"role": "Matrix", "inputs": 0}}'), "bad role for 'w'"),
        (lambda: init_with(v=Matrix(0, 1)), "no role for leaf 'w'. Its paths look like 'v'"),
        (lambda: init_with(w=Matrix(0, 2)), "leaf 'w', which does not suit its shape"),
        (lambda: init_with(w=Matrix(0, -2)), "leaf 'w', which does not suit its shape"),
        (lambda: ab.trace_axes({"w": jnp.ones(2)}, jnp.sum), "`f` must be a function"),
        (lambda: ab.trace_axes(jnp.sum, jnp.arange(3)), "`params` holds no floating"),
        (lambda: ab.trace_axes(lambda p: 0, {"a/b": jnp.ones(2), "a": {"b": jnp.ones(2)}}), "two leaves .* 'a/b'"),
        (lambda: ab.diagnostics(init_with(w=Matrix(0, 1)), by_layer=True), "`by_layer` needs `axes`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_misspelt_amendment_warns():
    with pytest.warns(UserWarning, match="'W' matches no leaf"):
        init_with(w=Matrix(0, 1), W=Lookup())


def warnings_of(tx, shapes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            jax.eval_shape(tx.init, abstract(shapes))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("path", "shape", "rule"),
    [
        ("wi_0/kernel", (64, 4, 256), -2),
        ("query/kernel", (64, 4, 8, 16), -3),
        ("mlp/gating_einsum", (2, 256, 64), -2),
        ("model/layers.0.mlp.up_proj.weight", (256, 64), -2),
        ("layers/weight", (4, 256, 64), 1),
        ("cell/weight_ih", (256, 64), -2),
        ("q_proj/kernel", (64, 4, 16), -2),
        ("embed_tokens/weight", (1000, 64), 1),
        ("transformer/wte", (1000, 64), -2),
        ("embedder/input_embedding", (1000, 64), -2),
        ("embed/embeddings", (1000, 64), -2),
        ("input_layernorm/weight", (4, 64), 1),
        ("ln_1/g", (4, 64), -2),
        ("layers/0", (32, 64), -2),
    ],
)
def test_a_doubtful_guess_stays_and_warns_once(path, shape, rule):
    module, leaf = path.split("/")
    shapes = {module: {leaf: shape}, "sure": {"kernel": (8, 8)}}
    (message,) = warnings_of(ab.adablockw(0.1), shapes)
    assert f"'{path}'" in message
    assert "trace_axes" in message
    assert "sure" not in message
    description = ab.describe(abstract(shapes))
    assert {row.path: row.rule for row in description.rows}[path] == ab.Blocks(16, rule)
    assert list(description.notes) == [path]
    assert str(description).count("guess: ") == description._repr_html_().count("guess: ") == 1
    assert len(warnings_of(ab.adablockw(0.1, partition=ab.by_path({"sure": ab.Full()})), shapes)) == 1
    assert warnings_of(ab.adablockw(0.1, partition=ab.by_path({re.escape(path): ab.Diagonal()})), shapes) == []
