"""The three recipes of docs/architecture.md, run as they stand on that page. They use public names only."""

import ast
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.helpers import ROOT, normal, relative, run, step_errors

CODE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text("utf-8"), flags=re.S))
GRADIENTS = normal(12, 6, 3)


@pytest.fixture(scope="module")
def page():
    names = {"ab": ab, "jax": jax, "jnp": jnp, "optax": optax, "params": {"kernel": jnp.ones((4, 2))}}
    exec(CODE, names)
    return names


def test_the_recipes_use_public_names_only():
    used = set(re.findall(r"\bab\.(\w+)", CODE))
    assert {"Rule", "Solver", "check_pending"} <= used <= set(ab.__all__)
    imports = [ast.unparse(node) for node in ast.walk(ast.parse(CODE)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not any("adablock" in line for line in imports)


def test_a_new_rule(page):
    found, _ = run(ab.scale_by_adablock(partition=page["Halves"]()), GRADIENTS)
    expected = reference.directions(GRADIENTS, reference.runs((6, 3), 3, 0))
    assert step_errors(found, expected)[-4:].max() < 1e-3


def test_a_new_stage(page):
    tx = optax.chain(ab.block_moments(block_size=3), page["adam_at_first"](8), ab.precondition())
    found, state = run(tx, GRADIENTS)
    adams, ours = (reference.directions(GRADIENTS, reference.runs((6, 3), size, 0)) for size in (1, 3))
    assert step_errors(found, np.concatenate([adams[:8], ours[8:]])).max() < 1e-3
    assert state[1].count == 12


def test_a_new_stage_in_the_wrong_place_names_itself_and_the_leaf(page):
    tx, params = optax.chain(page["adam_at_first"](8), ab.block_moments()), {"kernel": jnp.ones((4, 2))}
    with pytest.raises(TypeError, match=r"adam_at_first got a plain update for 'kernel'"):
        tx.update(params, tx.init(params))


def test_a_new_solver(page):
    tx = ab.scale_by_adablock(block_size=3, solver=page["VariancesOnly"]())
    expected = reference.directions(GRADIENTS, reference.runs((6, 3), 1, 0))
    chex.assert_trees_all_close(*relative(run(tx, GRADIENTS)[0], expected), rtol=0, atol=1e-4)
    with jax.enable_x64(), pytest.raises(ValueError, match="float32 only"):
        run(tx, GRADIENTS.astype(float))
