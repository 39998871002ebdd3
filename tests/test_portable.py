"""The portable solver's program. The tests that are marked `every_solver` hold its results to float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adablock_optax as ab
from adablock_optax._src.basics import messages
from adablock_optax._src.solvers import dispatch, platforms, portable
from tests import reference
from tests.helpers import normal, run, step_errors


def lowered(tx, shape, platform):
    params = jax.ShapeDtypeStruct(shape, jnp.float32)
    traced = jax.jit(tx.update, donate_argnums=1).trace(params, jax.eval_shape(tx.init, params))
    return traced.lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(("platform", "bits"), [("cpu", 32), ("cuda", 8), ("tpu", 32)])
def test_it_makes_no_custom_call(platform, bits):
    assert (
        "custom_call" not in lowered(ab.adablock(0.1, solver="portable", nu_bits=bits), (300, 256), platform).as_text()
    )


def test_neither_its_program_nor_its_scratch_grows_with_the_blocks():
    shapes = [(1024, 1024), (8192, 8192)]
    small, large = (lowered(ab.adablock(0.1, solver="portable"), shape, "cpu") for shape in shapes)
    assert len(large.as_text().splitlines()) < 1.02 * len(small.as_text().splitlines())
    # Beside the chunk, there is room for a few arrays like the leaf. Dense blocks would be 16 times the leaf.
    assert large.compile().memory_analysis().temp_size_in_bytes < 2 * 4 * 8192**2


def test_blocks_in_several_chunks(monkeypatch):
    monkeypatch.setattr(portable, "CHUNK_ENTRIES", 7 * 5**2)
    gradients = normal(16, 3, 13, 11)
    updates, _ = run(ab.scale_by_adablock(partition=ab.Blocks(5, 1), solver="portable"), gradients)
    errors = step_errors(updates, reference.directions(gradients, reference.runs((3, 13, 11), 5, 1)))
    assert errors[-3:].max() < 1e-3
    assert errors.max() < 5e-2  # V is singular at first.


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_is_a_tpus_default_where_no_eigenvalues_are_needed(monkeypatch):
    monkeypatch.setattr(platforms, "backend_platform", lambda: "tpu")
    monkeypatch.setattr(dispatch, "_warn_once", messages.warn_once())
    assert ab.solver_in_use() == ab.solver_in_use(block_size=200) == "portable"
    assert "custom_call" not in lowered(ab.adablock(0.1), (256, 256), "tpu").as_text()
    with pytest.warns(UserWarning, match="using eigh.*need eigenvalues"):
        assert re.search("custom_call @Eigh", lowered(ab.block_amsgrad(0.1), (256, 256), "tpu").as_text())


def test_only_a_program_for_a_tpu_traces_it(monkeypatch):
    traced, solve = [], portable._solve
    monkeypatch.setattr(portable, "_solve", lambda *arguments: traced.append(True) or solve(*arguments))
    lowered(ab.adablock(0.1), (19, 7), "cpu")
    assert not traced
    lowered(ab.adablock(0.1), (19, 7), "tpu")
    assert traced


@pytest.mark.filterwarnings("error::UserWarning")
def test_by_name_it_leaves_eigenvalues_to_eigh():
    gradients = normal(12, 4, 3)
    updates, _ = run(ab.block_amsgrad(-1.0, solver="portable"), gradients)
    expected = reference.directions(gradients, reference.runs((4, 3), 4, 0), amsgrad=True)
    assert step_errors(updates, expected)[-3:].max() < 1e-3


def test_its_derivative_matches_finite_differences(x64):
    gradients, change = np.float64(normal(8, 4, 2)), normal(8, 4, 2, seed=1)
    tx, blocks = ab.scale_by_adablock(solver="portable"), reference.runs((4, 2), 4, 0)

    def last_step(t):
        _, updates = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(gradients[0]), gradients + t * change)
        return updates[-1].sum()

    before, after = (reference.directions(gradients + t * change, blocks)[-1].sum() for t in np.array([-1e-5, 1e-5]))
    assert jax.jit(jax.grad(last_step))(0.0) == pytest.approx((after - before) / 2e-5, rel=1e-5)
