"""JAX's strict modes, second derivatives, large `vmap`s, export and the persistent cache."""

import contextlib
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adablock_optax as ab
from tests.family import VectorsToo, every_optimizer, every_path, make, take_steps, tree
from tests.helpers import ROOT, normal, python, relative


@contextlib.contextmanager
def strict_modes():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.legacy_prng_key("error"),
        jax.debug_nans(),
        jax.debug_infs(),
        jax.debug_key_reuse(True),
    ):
        yield


@every_optimizer
@pytest.mark.matrix
def test_strict_modes(name):
    expected, _ = take_steps(make(name), tree(), [1, 2])
    with strict_modes():
        found, state = take_steps(make(name), tree(), [1, 2])
    chex.assert_trees_all_close(*relative(found, expected), rtol=0, atol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@every_path
@pytest.mark.matrix
def test_strict_modes_with_jit_disabled_as_when_hunting_a_nan(name, solver):
    expected, _ = take_steps(make(name, solver), tree(), [1])
    with strict_modes(), jax.disable_jit():
        chex.assert_trees_all_close(
            *relative(take_steps(make(name, solver), tree(), [1])[0], expected), rtol=0, atol=1e-2
        )


def without_derivative(function):
    """V in codes has none."""
    return lambda gradient: function(jax.lax.stop_gradient(gradient))


@every_path
@pytest.mark.matrix
def test_strict_modes_under_jit_vmap_and_grad(name, solver):
    tx, gradients = make(name, solver, **({"l1": 0.1} if "fd" in name else {})), jnp.asarray(normal(2, 4, 3))

    def total(gradient):
        return tx.update(gradient, tx.init(gradient), gradient)[0].sum()

    if "bits" in name:
        total = without_derivative(total)
    with strict_modes(), jax.transfer_guard_host_to_device("disallow"):
        value, (same, slope) = jax.jit(lambda g: (jax.vmap(total)(g), jax.value_and_grad(total)(g[0])))(gradients)
    assert value[0] == pytest.approx(float(same), abs=1e-2)
    assert np.isfinite(slope).all()


@pytest.mark.parametrize("name", ["adablock", "ada_fd"])
def test_jaxs_own_checks_and_no_leaked_tracer(name, small_heap):
    tx = make(name)
    with jax.checking_leaks(), jax.enable_checks(True):
        updates = jax.eval_shape(jax.vmap(lambda g: tx.update(g, tx.init(g))[0]), jnp.ones((2, 4, 5)))
    assert updates.shape == (2, 4, 5)


def test_strict_modes_in_diagnostics():
    _, state = take_steps(make("radablock_clip"), tree(), [1, 2])
    with strict_modes():
        assert ab.diagnostics(state, partition=VectorsToo())["kernel/floored"] == 0.5


def sum_of_steps(tx, scale):
    gradients = normal(3, 4, 2)
    scales = jnp.array([scale, 1])
    return jax.lax.scan(lambda s, g: tx.update(g + scales, s)[::-1], tx.init(gradients[0]), gradients)[1].sum()


@pytest.mark.parametrize(("name", "solver"), [("adablock", "native"), ("block_amsgrad", "eigh"), ("ada_fd", None)])
@pytest.mark.parametrize(("outer", "inner"), [(jax.grad, jax.grad), (jax.jacfwd, jax.grad), (jax.jacfwd, jax.jacfwd)])
def test_second_derivatives_are_refused_by_name(name, solver, outer, inner):
    with pytest.raises(NotImplementedError, match="second derivatives"):
        jax.eval_shape(outer(inner(functools.partial(sum_of_steps, make(name, solver)))), 1.0)


def test_second_derivatives_of_diagonal_leaves_are_right(x64):
    slope = jax.jit(jax.grad(functools.partial(sum_of_steps, ab.adablock(0.1, partition=ab.Diagonal()))))
    assert jax.grad(slope)(1.0) == pytest.approx(float(slope(1.001) - slope(0.999)) / 0.002, rel=1e-3)


@pytest.mark.parametrize(("rates", "options"), [(8, "sketch_size=64"), (256, "")])
@pytest.mark.matrix
def test_a_sketch_under_vmap_does_not_deadlock(rates, options):
    script = f"""
import jax, jax.numpy as jnp, numpy as np, adablock_optax as ab
start = list(jax.random.normal(jax.random.key(0), (2, 32, 8)))
def train(rate):
    tx = ab.ada_fd(rate, {options})
    def step(carry, _):
        updates, state = tx.update(jax.tree.map(jnp.sin, carry[0]), carry[1], carry[0])
        return (jax.tree.map(jnp.add, carry[0], updates), state), None
    return jax.lax.scan(step, (start, tx.init(start)), length=4)[0][0][1]
rates = jnp.linspace(0.1, 1, {rates})
np.testing.assert_allclose(jax.jit(jax.vmap(train))(rates)[-1], train(1.0), atol=1e-3)
print("finished")
"""
    assert "finished" in python("-c", script, timeout=120)


@every_path
@pytest.mark.matrix
def test_vmap_enlarges_no_lapack_call(name, solver):
    tx, gradients = make(name, solver, **({"l1": 0.1} if "fd" in name else {})), normal(77, 8, 3)
    differentiate = without_derivative if "bits" in name else jax.grad
    function = jax.vmap(differentiate(lambda g: tx.update(g, tx.init(g), g)[0].sum()))
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))):
        calls = [line for line in jax.jit(function).lower(gradients).as_text().splitlines() if "@lapack" in line]
    assert calls or ("bits" in name and solver == "native") or name == "rotated_adam"
    assert not any("77x" in call for call in calls)


def test_export_needs_one_line():
    script = """
import jax, jax.numpy as jnp, adablock_optax as ab
tx, params = ab.adablock(-1.0), jnp.ones((4, 50_000))  # So large that V's update is native too.
allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in ("adablock_solve", "adablock_solve_cuda")]
exported = jax.export.export(jax.jit(tx.update), disabled_checks=allowed)(params, tx.init(params))
print(f"{exported.call(params, tx.init(params))[0].mean():.2f}")
"""
    assert python("-c", script).strip().endswith("0.50")


@pytest.mark.exhaustive
def test_ada_fd_exports_with_the_manuals_line_and_loads_in_another_process(tmp_path):
    (code,) = re.findall(r"```python\n(tx = ab.ada_fd.*?)```", (ROOT / "docs" / "solvers.md").read_text("utf-8"), re.S)
    names = {"ab": ab, "jax": jax, "params": normal(6, 3)}
    exec(code, names)
    state, structure = jax.tree.flatten(names["tx"].init(names["params"]))

    def update(gradient):
        return names["tx"].update(gradient, jax.tree.unflatten(structure, state))[0]

    exported = jax.export.export(jax.jit(update), disabled_checks=names["allowed"])(names["params"])
    (tmp_path / "step").write_bytes(exported.serialize())
    script = """
import pathlib, jax, numpy as np
print(jax.export.deserialize(pathlib.Path("step").read_bytes()).call(np.ones((6, 3), "float32")).mean())
"""
    assert float(python("-c", script, cwd=tmp_path)) == pytest.approx(float(update(jnp.ones((6, 3))).mean()), rel=1e-4)


CACHED_STEP = """
import sys, jax, jax.numpy as jnp, adablock_optax as ab
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, sys.argv[1]),))
params = jax.device_put(jnp.ones((4, 6)), jax.NamedSharding(mesh, jax.P(None, "x")))
for solver in sys.argv[2:]:
    tx = ab.adablock(-1.0, solver=solver)
    step = jax.jit(tx.update).lower(params, tx.init(params)).compile()
    print(solver, "adablock_solve" in step.as_text(), f"{step(params, tx.init(params))[0].mean():.2f}")
"""


@pytest.mark.parametrize(("kind", "option"), [("Explicit", "0"), ("Auto", "1")])
@pytest.mark.matrix
def test_a_second_run_on_two_devices_finds_its_step_in_the_persistent_cache(kind, option, tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": option}
    for _ in range(2):
        output = python("-W", "error:On an Auto mesh", "-c", CACHED_STEP, kind, "native", "eigh", **settings)
        assert "native True 0.50\neigh False 0.50" in output
        assert len(list(tmp_path.glob("jit_update*"))) == 2


def test_a_step_that_will_miss_the_cache_says_how_to_mend_that(tmp_path):
    output = python(
        "-W", "always", "-c", CACHED_STEP, "Auto", "native", "eigh", JAX_COMPILATION_CACHE_DIR=str(tmp_path)
    )
    assert output.count("jax_remove_custom_partitioning_ptr_from_cache_key") == 1
