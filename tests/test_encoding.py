"""V in 8 and 16 bits."""

import dataclasses
import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from tests import reference
from tests.family import OPTIONS, make, take_steps, tree
from tests.helpers import both_solvers, every_solver, normal, relative, run, step_errors
from tests.test_checkpoints import through_flax, through_orbax
from tests.test_sharding import both_meshes, sharded_run

both_widths = pytest.mark.parametrize("bits", [8, 16])
LABELS = np.array([[0, 1, 0, 2], [1, 0, 0, 1], [0, 3, 3, 0]])
LAYOUTS = {
    "short last block": (ab.Blocks(16, 0), (19, 3), reference.runs((19, 3), 16, 0)),
    "two axes": (ab.Blocks(5, (2, 0)), (3, 2, 7), reference.runs((3, 2, 7), 5, (2, 0))),
    "groups": (ab.Groups(LABELS), LABELS.shape, reference.groups(LABELS)),
}


def correlated(steps, *shape):
    return normal(steps, *shape) + normal(steps, *[1] * len(shape), seed=1)


def blocks_of(moments, blocks):
    """Each block's m, variances and codes."""
    moments = jax.device_get(moments)
    mu, nu, codes = np.ravel(moments.mu), np.ravel(moments.nu), np.reshape(moments.codes, (moments.nu.size, -1))
    return [(mu[block], nu[block], codes[block]) for block in blocks]


@every_solver
@pytest.mark.parametrize(("layout", "bits"), [*((layout, 8) for layout in LAYOUTS), ("short last block", 16)])
@pytest.mark.matrix
def test_a_step_follows_the_documented_format(layout, bits, solver):
    rule, shape, blocks = LAYOUTS[layout]
    tx, gradients = ab.scale_by_adablock(b2=0.95, partition=rule, solver=solver, nu_bits=bits), correlated(40, *shape)
    take_step, state = jax.jit(tx.update), tx.init(gradients[0])
    for gradient in gradients:
        before, (update, state) = state[0], take_step(gradient, state)
    after = state[0]
    differences = []
    for block, (_, nu, codes), (mu, new_nu, new_codes) in zip(
        blocks, blocks_of(before, blocks), blocks_of(after, blocks), strict=True
    ):
        seeds = [reference.seed(40, position) for position in block]
        variances, expected = reference.next_codes(nu, codes, gradients[-1].ravel()[block], seeds, 0.95)
        np.testing.assert_allclose(new_nu, variances, rtol=1e-5)
        differences += list(np.abs(new_codes.astype(int) - expected).ravel())
        step, _ = reference.solve(reference.decode(new_nu, new_codes) / (1 - 0.95**40), mu / (1 - 0.9**40))
        chex.assert_trees_all_close(*relative(np.ravel(update)[block], step), rtol=0, atol=1e-3)
    assert max(differences) <= 1  # At a boundary, float32 may round the other way.
    assert np.mean(differences) < 0.01


@pytest.mark.parametrize(
    ("name", "options", "maths"),
    [
        ("block_amsgrad", {}, {"amsgrad": True}),
        ("block_adabelief", {"nesterov": True}, {"belief": True, "nesterov": True}),
        ("block_rmsprop", {}, {"b1": 0, "b2": 0.9, "correct": False}),
        ("radablock", {"num_layers": 0}, {"selected": lambda t: False}),
        (
            "radablock_clip",
            {"final_learning_rate": 1.0, "gamma": 0.1},
            {"bounds": lambda t: (1 - 1 / (0.1 * t + 1), 1 + 10 / t)},
        ),
    ],
)
@both_solvers
@pytest.mark.matrix
def test_16_bits_take_the_true_steps_with_every_stage(name, options, maths, solver):
    gradients = correlated(40, 11, 3)
    found, _ = run(getattr(ab, name)(1.0, block_size=4, solver=solver, nu_bits=16, **options), gradients)
    assert step_errors(-found, reference.directions(gradients, reference.runs((11, 3), 4, 0), **maths))[8:].max() < 2e-3


def test_every_average_takes_nu_bits_and_the_default_injects_nothing():
    without = {name for name in OPTIONS if "nu_bits" not in inspect.signature(getattr(ab, name)).parameters}
    assert without == {"block_adagrad", "block_adafom", "rotated_adam", *(name for name in OPTIONS if "fd" in name)}
    for name in OPTIONS.keys() - without:
        assert optax.tree.get(jax.eval_shape(make(name, nu_bits=8).init, tree()), "codes")["kernel"].dtype == np.int8
    assert "nu_bits" not in optax.inject_hyperparams(ab.adablockw)(0.1).init(tree()).hyperparams
    chex.assert_trees_all_equal(
        *relative(*(take_steps(make("adablock", nu_bits=bits), tree(), [1]) for bits in (None, 32)))
    )


@pytest.mark.parametrize(("size", "bits", "expected"), [(16, 8, 16), (32, 8, 24), (16, 16, 24), (9, 8, 12), (1, 8, 9)])
def test_bytes_a_weight(size, bits, expected):
    params, rule = jnp.ones((288, 2)), ab.Blocks(size, 0)
    state = ab.adablock(0.1, partition=rule, nu_bits=bits).init(params)
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == expected * params.size
    assert ab.describe(params, rule, nu_bits=bits).state_bytes == expected * params.size


@both_solvers
def test_a_step_makes_no_copy_of_v_in_floats(solver):
    tx, params = ab.adablock(0.1, solver=solver, nu_bits=8), jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    compiled = jax.jit(tx.update, donate_argnums=1).lower(params, jax.eval_shape(tx.init, params)).compile()
    # V in floats is 36 bytes a weight. Plain JAX cannot write the new codes over the old ones.
    assert compiled.memory_analysis().temp_size_in_bytes / params.size < {"native": 8.1, "eigh": 30}[solver]


def test_changes_far_under_one_code_add_up():
    """At b2 = 0.999, a gradient moves a correlation by about an eighth of a code."""
    gradients = normal(4000, 2, 400)
    gradients[:, 1] = 0.6 * gradients[:, 0] + 0.8 * gradients[:, 1]
    gradients[1000:, 1] *= -1
    _, state = run(ab.scale_by_adablock(nu_bits=8), gradients)
    blocks, whole = reference.runs((2, 400), 2, 0), reference.second_moments(gradients)
    errors = [
        reference.decode(nu, codes)[0, 1] - whole[block[0], block[1]]
        for block, (_, nu, codes) in zip(blocks, blocks_of(state[0], blocks), strict=True)
    ]
    assert abs(np.mean(errors)) < 0.015
    assert np.std(errors) < 0.1


def hard_gradients(size):
    """For each case, 150 steps of 8 blocks."""
    noise, shared = normal(150, size, 8), normal(150, 1, 8, seed=1)
    cases = {"independent": noise, "steady": normal(size, 8, seed=2) + 0.05 * noise, "spike": noise.copy()}
    cases["spike"][60] *= 1e4
    cases["late"] = noise * (np.arange(150)[:, None, None] >= 10 * (np.arange(size)[:, None] % 9))
    return cases | {f"equal to {gap}": shared + np.float32(gap) * noise for gap in (0.1, 0.03, 0.003, 0)}


@pytest.mark.parametrize(
    ("size", "bits", "solver", "dtype"),
    [
        (4, 8, "eigh", "float32"),
        (16, 8, "native", "float32"),
        pytest.param(32, 8, "native", "float64", marks=pytest.mark.cpu_only),
        (16, 16, "native", "float32"),
    ],
)
@pytest.mark.matrix
def test_steps_stay_bounded_while_v_is_singular_and_on_nearly_equal_coordinates(size, bits, solver, dtype):
    with jax.enable_x64(dtype == "float64"):
        for name, gradients in hard_gradients(size).items():
            found, _ = run(optimizer(size, bits, solver), gradients.astype(dtype))
            lengths = np.linalg.norm(found, axis=(1, 2)) / true_lengths(name, size)
            assert lengths.max() < 1.3, name
            assert np.median(lengths) > 0.25, name


def test_gradients_that_stay_in_two_directions_get_shorter_steps_than_adams():
    gradients = np.einsum("tkn,kbn->tbn", normal(400, 2, 12), normal(2, 16, 12, seed=1))
    found, _ = run(optimizer(16, 8, "native"), gradients)
    true, adams = (
        reference.directions(gradients, blocks)
        for blocks in (reference.runs((16, 12), 16, 0), reference.singletons((16, 12)))
    )
    lengths = np.linalg.norm([found, true, adams], axis=(2, 3))
    assert (lengths[0] < 2.5 * lengths[1]).all()
    assert (lengths[0] < lengths[2]).all()


@functools.cache
def optimizer(size, bits, solver):
    return ab.scale_by_adablock(block_size=size, solver=solver, nu_bits=bits)


@functools.cache
def true_lengths(name, size):
    steps = reference.directions(hard_gradients(size)[name], reference.runs((size, 8), size, 0))
    return np.linalg.norm(steps, axis=(1, 2))


@every_solver
def test_extreme_gradients_spoil_no_other_block(solver):
    gradients = correlated(30, 4, 7) * np.float32([1, 1e17, 1e-15, 1e-30, 0, 1, 1])
    gradients[:, 0, 0] *= 1e6
    gradients[3, 1, 5:] = np.nan, np.inf
    found, _ = run(ab.scale_by_adablock(eps=1e-30, solver=solver, nu_bits=16), gradients)
    expected = reference.directions(gradients[..., :3], reference.runs((4, 3), 4, 0), eps=1e-30)
    assert step_errors(found[..., :3], expected)[10:].max() < 1e-2
    assert not found[..., 3:5].any()
    assert (np.isnan(found[3:, :, 5:]) == (np.arange(4) == 1)[:, None]).all()


@pytest.mark.several_devices
@both_meshes
@pytest.mark.parametrize("spec", [P("x", "y"), P(("x", "y"))], ids=["whole blocks", "cut blocks"])
def test_sharding_changes_no_code(kind, spec):
    gradients, tx = correlated(12, 16, 20), make("adablock", "native", nu_bits=8)
    _, state, _ = sharded_run(tx, gradients, jax.make_mesh((2, 4), ("x", "y"), (kind, kind)), spec)
    np.testing.assert_array_equal(state[0].codes, run(tx, gradients)[1][0].codes)


def test_a_solver_of_ones_own_is_given_floats():
    @dataclasses.dataclass(frozen=True)
    class SecondSlot(ab.Solver):
        name = "second slot"

        def solve(self, operands, scalars, size, axis, platform):
            return operands.moment[..., 1], None

    gradients = correlated(20, 4)
    found, _ = run(ab.scale_by_adablock(partition=ab.Full(), solver=SecondSlot(), nu_bits=16), gradients)
    whole = reference.second_moments(gradients)
    chex.assert_trees_all_close(*relative(found[-1] * (1 - 0.9**20), reference.pack(whole, 2)[:, 1]), rtol=0, atol=1e-3)


def test_diagnostics_and_from_adam():
    gradients = {"kernel": correlated(60, 6, 3), "bias": correlated(60, 3)}
    adam = run(optax.adam(0.1), gradients)[1]
    reports, updates = [], []
    for bits in (16, 32):
        tx = ab.adablock(0.1, nu_bits=bits)
        steps, state = run(tx, gradients, ab.from_adam(adam, tx.init(jax.tree.map(lambda x: x[0], gradients))))
        reports.append(jax.tree.map(float, ab.diagnostics(state)))
        updates.append(steps)
    chex.assert_trees_all_close(*relative(*updates), rtol=0, atol=2e-3)
    assert reports[0] == pytest.approx(reports[1], rel=5e-3, abs=1e-3)


@pytest.mark.parametrize(("saved", "asked"), [(8, 16), (16, 8), (8, 32), (32, 8)])
def test_a_state_of_another_width_is_refused(saved, asked):
    with pytest.raises(ValueError, match=f"`nu_bits` is {asked}.*migrate"):
        make("adablock", nu_bits=asked).update(tree(), make("adablock", nu_bits=saved).init(tree()))


@pytest.mark.parametrize("through", [through_flax, through_orbax])
def test_so_is_a_checkpoint_whose_codes_were_cast_to_it(through, tmp_path):
    narrow, wide = make("adablock", nu_bits=8), make("adablock", nu_bits=16)
    restored = through(take_steps(wide, tree(), [1])[1], narrow.init(tree()), tmp_path)
    with pytest.raises(ValueError, match="`nu_bits`"):
        narrow.update(tree(), restored)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nu_bits": 4}, ValueError, "`nu_bits` must be 8, 16 or 32"),
        ({"nu_bits": 8.0}, TypeError, "`nu_bits` must be an int"),
        ({"nu_bits": 8, "b2": None}, ValueError, "needs a `b2`"),
        ({"solver": "fast"}, ValueError, "`solver`"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ab.block_moments(**options)


@both_solvers
def test_derivatives_are_refused_except_where_they_do_not_pass_through_v(solver):
    def total(rate, gradients):
        tx = make("adablock", solver, rate, nu_bits=8)
        return tx.update(gradients, tx.init(gradients))[0]["kernel"].sum()

    with pytest.raises(NotImplementedError, match=r"`nu_bits`.*no derivative"):
        jax.grad(total, 1)(0.1, tree())
    assert float(jax.grad(total)(0.1, tree())) == pytest.approx(float(total(1.0, tree())), rel=1e-4)
