"""Every public optimizer works wherever `optax.adam` does."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import adablock_optax as ab
from tests.family import OPTIONS, every_optimizer, every_path, make, take_steps, tree
from tests.helpers import minimize, normal, relative

STEPS = range(1, 4)


def types(values):
    return jax.tree.map(lambda x: (x.shape, x.dtype, jax.typeof(x).weak_type), values)


def test_the_matrix_covers_every_public_optimizer():
    functions = {name: getattr(ab, name) for name in ab.__all__ if inspect.isfunction(getattr(ab, name))}
    returning = {name for name, f in functions.items() if "GradientTransformation" in str(f.__annotations__["return"])}
    stages = {"block_moments", "clip_spectrum", "random_layer_mask", "precondition"}
    assert returning - stages - {"add_slow_momentum", "orthogonalize", "rotate"} == set(OPTIONS)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name.startswith("rada")])
def test_the_mask_passes_over_each_leaf_at_times(name):
    drawn, always = (take_steps(make(name, num_layers=n), tree(), STEPS)[0] for n in (1, 2))
    assert all(np.abs(drawn[leaf] - always[leaf]).max() > 1e-3 for leaf in drawn)


@every_optimizer
@pytest.mark.matrix
def test_converges_on_a_parabola_and_on_rosenbrock(name):
    def loss(x):
        (a, b), bowl = x["valley"][:, 0], x["bowl"][:, 0]
        return (1 - a) ** 2 + 100 * (b - a**2) ** 2 + jnp.sum(jnp.array([1.0, 10.0]) * (bowl - 1) ** 2)

    summing = "fd" in name or name in ("block_adagrad", "block_adafom")
    rate = 0.5 if summing else optax.cosine_decay_schedule(0.02 if name == "block_rmsprop" else 0.1, 5000)
    start = {"valley": jnp.zeros((2, 1)), "bowl": jnp.array([[-1.0], [3.0]])}
    chex.assert_trees_all_close(
        *relative(minimize(make(name, None, rate), loss, start, 5000), optax.tree.ones_like(start)), rtol=0, atol=0.02
    )


@every_optimizer
@pytest.mark.matrix
def test_jit_compiles_once_donates_and_ignores_unknown_keywords(name):
    tx = make(name)
    chex.clear_trace_counter()

    @jax.jit(donate_argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params, value=1.0, unheard_of="x")
        return optax.apply_updates(params, updates), state

    for _ in range(2):  # The second `init` must not return buffers that the first run gave away.
        params = tree()
        state = tx.init(params)
        for seed in STEPS:
            params, state = step(params, state, tree(seed))
        chex.assert_trees_all_close(*relative(params, take_steps(tx, tree(), STEPS)[0]), rtol=0, atol=1e-3)


@every_optimizer
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.matrix
def test_state_types_are_the_same_after_a_step(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        tx, params = make(name), tree(0, dtype)
        state = tx.init(params)
        updates, traced = jax.eval_shape(tx.update, params, state, params)
        assert types(traced) == types(state)
        assert types(jax.eval_shape(tx.init, params)) == types(state)
        assert types(tx.init(jax.eval_shape(lambda: params))) == types(state)
        assert types(updates) == types(params)
        assert all((x.dtype.itemsize >= 4 or x.dtype == "int8") and x.size for x in jax.tree.leaves(state))
        updates, eager = tx.update(params, state, params)
        assert types(eager) == types(state)
        assert types(updates) == types(params)
        assert all(np.isfinite(x.astype("float32")).all() for x in jax.tree.leaves(updates))


@every_optimizer
def test_float32_stays_float32_when_x64_is_on(name, x64):
    tx, params = make(name), tree()
    state = tx.init(params)
    assert types(jax.eval_shape(tx.update, params, state, params)) == types((params, state))


@every_optimizer
def test_a_constant_schedule_equals_a_float(name):
    expected, _ = take_steps(make(name), tree(), STEPS)
    chex.assert_trees_all_close(
        *relative(take_steps(make(name, None, optax.constant_schedule(0.1)), tree(), STEPS)[0], expected),
        rtol=0,
        atol=1e-5,
    )


@every_optimizer
def test_tree_map_params_reaches_exactly_the_per_weight_state(name):
    tx = make(name)
    _, state = take_steps(tx, tree(), [1])
    marked = optax.tree_map_params(tx, lambda x, p: x.shape[: p.ndim] == p.shape, state, tree())
    assert any(leaf is True for leaf in jax.tree.leaves(marked))
    assert all(leaf is True or leaf.ndim == 0 for leaf in jax.tree.leaves(marked))


@every_optimizer
def test_masked_and_partition(name):
    alone = {"num_layers": 2} if name.startswith("rada") else {}  # With the bias hidden, the kernel is always drawn.
    expected, _ = take_steps(make(name, **alone), tree(), STEPS)
    masked = optax.masked(make(name), {"kernel": True, "bias": False})
    chex.assert_trees_all_close(
        *relative(take_steps(masked, tree(), STEPS)[0]["kernel"], expected["kernel"]), rtol=0, atol=1e-5
    )
    split = optax.partition({"ours": make(name), "frozen": optax.set_to_zero()}, {"kernel": "ours", "bias": "frozen"})
    chex.assert_trees_all_close(
        *relative(take_steps(split, tree(), STEPS)[0], {"kernel": expected["kernel"], "bias": tree()["bias"]}),
        rtol=0,
        atol=1e-5,
    )


@every_optimizer
def test_flatten(name):
    tx = make(name, partition=ab.Blocks(9, 0)) if "partition" in OPTIONS[name.split()[0]] else make(name)
    expected, _ = take_steps(tx, ravel_pytree(tree())[0], STEPS, like=lambda seed: ravel_pytree(tree(seed))[0])
    chex.assert_trees_all_close(
        *relative(ravel_pytree(take_steps(optax.flatten(tx), tree(), STEPS)[0])[0], expected), rtol=0, atol=1e-5
    )


@every_optimizer
@pytest.mark.matrix
def test_multi_steps_inside_apply_if_finite_inside_scan(name):
    tx = optax.apply_if_finite(optax.MultiSteps(make(name), 2).gradient_transformation(), 5)
    spoiled = optax.tree.scale(jnp.nan, tree())
    gradients = jax.tree.map(lambda *x: jnp.stack(x), tree(1), tree(1), spoiled, tree(2), tree(2))

    def step(carry, gradient):
        updates, state = tx.update(gradient, *carry[::-1])
        return (optax.apply_updates(carry[0], updates), state), None

    (found, _), _ = jax.lax.scan(step, (tree(), tx.init(tree())), gradients)
    chex.assert_trees_all_close(*relative(found, take_steps(make(name), tree(), [1, 2])[0]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in OPTIONS if not name.startswith("scale_by")])
@pytest.mark.matrix
def test_inject_hyperparams(name):
    static = {"static_args": "sketch_size"} if "fd" in name else {}
    tx = optax.inject_hyperparams(getattr(ab, name), **static)(learning_rate=0.0, **OPTIONS[name])
    state = optax.tree.set(tx.init(tree()), learning_rate=jnp.float32(0.1))
    jitted = optax.GradientTransformation(tx.init, jax.jit(tx.update))
    chex.assert_trees_all_close(
        *relative(take_steps(jitted, tree(), STEPS, state)[0], take_steps(make(name), tree(), STEPS)[0]),
        rtol=0,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("factory", "argument"),
    [
        (ab.scale_by_adablock, "block_size"),
        (ab.scale_by_adablock, "nu_bits"),
        (ab.block_moments, "block_size"),
        (ab.scale_by_ada_fd, "sketch_size"),
    ],
)
def test_an_injected_shape_names_static_args(factory, argument):
    with pytest.raises(TypeError, match=f"static_args=\\('{argument}',\\)"):
        optax.inject_hyperparams(factory)(**{argument: 8}).init(tree())
    assert optax.inject_hyperparams(factory, static_args=argument)(**{argument: 8}).init(tree()).count == 0


def test_injection_with_bfloat16_parameters_needs_hyperparam_dtype():
    params = tree(0, jnp.bfloat16)
    with pytest.raises(ValueError, match="hyperparam_dtype"):  # 0.999 rounds to 1.
        optax.inject_hyperparams(ab.adablock)(0.1).init(params)
    tx = optax.inject_hyperparams(ab.adablock, hyperparam_dtype=jnp.float32)(0.1)
    chex.assert_trees_all_close(
        *relative(*(t.update(params, t.init(params))[0] for t in (tx, ab.adablock(0.1)))), rtol=0, atol=1e-2
    )


@every_optimizer
def test_a_counter_at_its_maximum_stays_there(name):
    tx, most = make(name, None, optax.constant_schedule(0.1)), np.iinfo(np.int32).max
    params, state = take_steps(tx, tree(), STEPS)
    params, state = take_steps(tx, params, STEPS, optax.tree.set(state, count=jnp.int32(most)))
    assert {int(count) for _, count in optax.tree.get_all_with_path(state, "count")} == {most}
    assert all(np.abs(x).max() < 10 for x in jax.tree.leaves(params))


@every_path
@pytest.mark.matrix
def test_vmap_over_learning_rates(name, solver):
    def train(rate):
        return minimize(make(name, solver, rate), lambda x: jnp.sum(jnp.cos(x * normal(8, 3))), tree()["kernel"], 3)

    rates = jnp.array([0.01, 0.1])
    chex.assert_trees_all_close(
        *relative(jax.jit(jax.vmap(train))(rates), jax.lax.map(train, rates)), rtol=0, atol=2e-3
    )


def weighted_steps(tx, gradients):
    params = jnp.ones_like(gradients[0])
    _, updates = jax.lax.scan(lambda state, g: tx.update(g, state, params)[::-1], tx.init(params), gradients)
    return jnp.vdot(updates, normal(*updates.shape, seed=7))


@pytest.mark.parametrize(
    "name",
    ["adablock", "radablock_clip", "block_amsgrad", "adablock_muon with slow momentum", "ada_fd", "rotated_adablock"],
)
@pytest.mark.matrix
def test_grad_matches_finite_differences(name, x64):
    """The columns are blocks: a general one, one of rank 1, one with repeated eigenvalues, and one of zeros."""
    gradients = normal(6, 4, 4).astype(float)
    gradients[:, :, 1] = np.outer(normal(6), normal(4))
    gradients[:, :, 2] = np.eye(6, 4, -2) * 0.999 ** (np.arange(6)[:, None] / 2)
    gradients[:, :, 3] = 0
    direction = normal(6, 4, 4, seed=1) * (gradients != 0)
    direction[:, :, 1] = np.outer(normal(6), normal(4, seed=2))
    direction[2:, :, 2] = normal(4, 4, seed=3) * np.tri(4)
    tx = make(name, l1=0.3, l2=0.1) if name == "ada_fd" else make(name, eps=1e-3)
    function = jax.jit(jax.value_and_grad(lambda g: weighted_steps(tx, g)))
    _, slope = function(gradients)
    assert np.isfinite(slope).all()
    if name == "block_amsgrad":  # Sorting eigenvalues has a kink where they are equal.
        direction[:, :, 2] = 0
    if "rotated" in name:  # A weight's step jumps to 0 where its gradient is exactly 0.
        direction *= gradients != 0
    difference = (function(gradients + 1e-6 * direction)[0] - function(gradients - 1e-6 * direction)[0]) / 2e-6
    assert np.sum(slope * direction) == pytest.approx(float(difference), rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"compensate": True, "decay": 0.9}])
def test_grad_of_a_sketch_with_zero_and_repeated_singular_values(options, x64):
    gradients = np.concatenate([np.zeros((1, 6)), np.eye(2, 6), normal(4, 6)])
    direction = normal(7, 6, seed=1) * (np.arange(7) > 0)[:, None]
    function = jax.jit(jax.value_and_grad(lambda g: weighted_steps(make("scale_by_ada_fd", **options), g)))
    difference = (function(gradients + 1e-6 * direction)[0] - function(gradients - 1e-6 * direction)[0]) / 2e-6
    assert np.sum(function(gradients)[1] * direction) == pytest.approx(float(difference), rel=1e-5)


def test_grad_through_the_native_solver_is_the_float64_one():
    gradients = normal(6, 4, 3)
    gradients[:, :, 2] = 0
    slope = jax.grad(lambda g: weighted_steps(make("adablock", "auto", eps=0.1), g))
    found = slope(gradients)
    with jax.enable_x64():
        chex.assert_trees_all_close(*relative(found, slope(gradients.astype(float))), rtol=0, atol=2e-2)
