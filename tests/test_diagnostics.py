"""`diagnostics` and `from_adam`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adablock_optax as ab
from tests import reference
from tests.family import every_optimizer, make, take_steps, tree
from tests.helpers import normal, relative, run, size_ratios, step_errors


def correlated(steps, seed=0):
    return normal(steps, 6, 3, seed=seed) + 3 * normal(steps, 1, 3, seed=seed + 1)


def test_every_figure_matches_numpy():
    gradients, blocks = correlated(40), reference.runs((6, 3), 4, 0)
    tx = optax.chain(ab.block_moments(block_size=4), ab.clip_spectrum(0.3, 1.0), ab.precondition())
    found = jax.jit(lambda state: ab.diagnostics(state, block_size=4))(run(tx, {"w": gradients})[1])
    weights = 0.999 ** np.arange(40)[::-1]
    moments = [x.T * weights @ x / weights.sum() for x in (gradients.reshape(40, -1)[:, block] for block in blocks)]
    spectra = [np.linalg.eigvalsh(moment) for moment in moments]
    log_det = np.log(np.concatenate(spectra)).sum()
    gap = sum(np.log(np.diag(moment)).sum() for moment in moments) - log_det
    ours = reference.directions(gradients, blocks, bounds=lambda t: (0.3, 1.0))[-1]
    adams = reference.directions(gradients, reference.singletons((6, 3)))[-1]
    expected = {
        "log_det": log_det,
        "log_det_gap": gap,
        "gap_per_weight": gap / 18,
        "condition": np.exp(sum(len(s) * np.log(s[-1] / s[0]) for s in spectra) / 18),
        "floored": 0,
        "clipped": np.mean(np.abs(np.concatenate(spectra) ** -0.5 - 0.65) > 0.35),
        "angle_to_adam": np.degrees(np.arccos(np.vdot(ours, adams) / np.linalg.norm(ours) / np.linalg.norm(adams))),
        "rms_over_adam": np.linalg.norm(ours) / np.linalg.norm(adams),
    }
    assert 0 < expected["clipped"] < 1
    assert {key: float(x) for key, x in found.items()} == pytest.approx(
        {f"w/{k}": x for k, x in expected.items()}, rel=1e-3
    )


def test_the_gap_tells_which_leaves_deserve_blocks():
    half_dead = normal(500, 6, 3) * (np.arange(6) % 2)[:, None].astype("f")
    gradients = {
        "together": correlated(500),
        "apart": normal(500, 6, 3),
        "half dead": half_dead,
        "bias": normal(500, 3),
    }
    found = ab.diagnostics(run(ab.adablock(0.1), gradients)[1])
    assert found["together/gap_per_weight"] > 1
    assert found["apart/gap_per_weight"] < 0.02
    assert found["half dead/gap_per_weight"] < 0.02
    assert found["half dead/floored"] == 0
    assert found["half dead/condition"] < 2
    assert (found["bias/log_det_gap"], found["bias/condition"]) == (0, 1)
    assert found["bias/angle_to_adam"] < 1e-3


@every_optimizer
def test_finds_each_state_inside_wrappers(name):
    inner = optax.partition({"a": make(name), "b": optax.adam(0.1)}, {"kernel": "a", "bias": "b"})
    tx = optax.apply_if_finite(optax.MultiSteps(optax.chain(optax.clip(1.0), inner), 2).gradient_transformation(), 1)
    found = ab.diagnostics(tx.init(tree()), partition=None if name == "rotated_adam" else ab.fan_in(4))
    leaf = "kernel/rotated" if "rotated" in name else "kernel"
    assert ("kernel/escaped" if "fd" in name else f"{leaf}/log_det_gap") in found
    assert all(key.startswith("kernel/") and value.shape == () and np.isfinite(value) for key, value in found.items())


def test_reports_what_a_sketch_has_dropped():
    gradients = normal(50, 10)
    found = ab.diagnostics(run(ab.ada_fd(0.1, 4), {"w": gradients})[1])
    *_, (_, _, escaped, _) = reference.frequent_directions(gradients, 4)
    assert found["w/escaped"] == pytest.approx(escaped, rel=1e-4)
    assert found["w/escaped_share"] == pytest.approx(4 * escaped / np.sum(gradients**2), rel=1e-4)


def test_the_wrong_state_or_partition_is_refused():
    with pytest.raises(ValueError, match="`opt_state` holds no state"):
        ab.diagnostics(optax.adam(0.1).init(tree()))
    with pytest.raises(ValueError, match="another partition"):
        ab.diagnostics(make("adablock").init(tree()), block_size=5)


@pytest.mark.parametrize(
    ("steps", "adams", "ours", "given"),
    [
        (0, (0.9, 0.999), (0.9, 0.999), False),
        (3, (0.9, 0.999), (0.9, 0.999), False),
        (500, (0.9, 0.999), (0.9, 0.999), False),
        (30, (0.95, 0.95), (0.95, 0.95), False),
        (30, (0.95, 0.95), (0.95, 0.95), True),
        (30, (0.95, 0.999), (0.8, 0.9), True),
    ],
)
def test_from_adam_keeps_the_corrected_moments_and_the_schedules_place(steps, adams, ours, given):
    """The first step does the conversion. With no gradient, it adds nothing to the moments but one to the count."""
    schedule, params = optax.cosine_decay_schedule(0.1, 1000), {"w": jnp.ones((6, 3))}
    _, old = run(optax.adamw(schedule, *adams), {"w": correlated(steps)}, params=params)
    tx = ab.adablock(schedule, *ours)
    state = ab.from_adam(old, tx.init(params), **(dict(zip(("b1", "b2"), adams, strict=True)) if given else {}))
    moments, count = tx.update({"w": None}, state)[1][0], min(steps, 10)
    assert (moments.count, state[-1].count) == (count + 1, steps)
    assert not moments.nu["w"][..., 1:].any()
    found, expected = (moments.mu["w"], moments.nu["w"][..., 0]), (old[0].mu["w"], old[0].nu["w"])
    for new, adam, new_rate, adams_rate in zip(found, expected, ours, adams, strict=True):
        chex.assert_trees_all_close(
            *relative(new * (1 - adams_rate**steps), adam * (1 - new_rate**count)), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("steps", [30, 300])
def test_from_adam_needs_no_decays(steps, bits):
    gradients = normal(steps + 30, 32, 8)
    adam, ours = optax.adam(1.0, b2=0.95), ab.adablock(1.0, b2=0.95, nu_bits=bits)
    _, old = run(adam, gradients[:steps])
    found = run(ours, gradients[steps:], ab.from_adam(old, ours.init(gradients[0])))[0]
    ratios = size_ratios(found, run(adam, gradients[steps:], old)[0])
    assert 0.7 < ratios.min() <= ratios.max() < 1.4


@pytest.mark.parametrize(
    "old", [optax.adamax(1.0), optax.contrib.adopt(1.0), optax.adam(1.0)], ids=["adamax", "adopt", "adam"]
)
def test_from_adam_gives_a_sane_step_or_refuses_what_only_looks_like_adams_state(old, request):
    ours, refused = ab.adablock(1.0), []
    for scale in (1e-4, 1e-2, 1, 100, 1e4):
        gradients = scale * normal(1001, 32, 8)
        arguments = run(old, gradients[:-1])[1], ours.init(gradients[0])
        try:
            ab.from_adam(*arguments)
        except ValueError as error:
            assert "Adamax or ADOPT" in str(error)
            refused.append(scale)
        step = run(ours, gradients[-1:], jax.jit(ab.from_adam)(*arguments))[0]
        assert 0.09 < np.sqrt(np.mean(step**2)) < 1
    assert refused == {"adamax": [1e-4, 1e-2, 1e4], "adopt": [1e-4, 1e-2], "adam": []}[request.node.callspec.id]


@pytest.mark.parametrize("start", [np.ones(50, "f"), normal(2), normal(200)], ids=["equal", "2", "200"])
def test_from_adam_takes_adams_state_at_any_step_as_a_small_problem_converges(start):
    adam, fresh = optax.adam(0.01), ab.adablock(0.01, partition=ab.Diagonal()).init(start)

    def step(carry, _):
        updates, state = adam.update(*carry)
        return (carry[0] + updates, state), ab.from_adam(state, fresh)[0].count

    np.testing.assert_array_equal(jax.lax.scan(step, (start, adam.init(start)), length=2000)[1], np.arange(1, 2001))


@pytest.mark.parametrize("shared", [0, 3], ids=["independent", "correlated"])
def test_from_adam_has_no_jump_and_soon_acts_as_adablock(shared):
    before, after = np.split(normal(2300, 6, 50) + shared * normal(2300, 1, 50, seed=1), [2000])
    adam, ours = (factory(optax.cosine_decay_schedule(0.1, 4000)) for factory in (optax.adam, ab.adablock))
    _, old = run(adam, before)
    switched, _ = run(ours, after, jax.jit(ab.from_adam)(old, ours.init(after[0])))
    stayed, always = run(adam, after, old)[0], run(ours, after, run(ours, before)[1])[0]
    sizes = np.linalg.norm([switched, stayed, always], axis=(2, 3))
    assert (sizes[0] > (0.6 if shared else 0.9) * sizes[1:].min(0)).all()
    assert (sizes[0] < 1.1 * sizes[1:].max(0)).all()
    assert sizes[0, 0] == pytest.approx(sizes[1, 0], rel=0.15)
    if shared:
        assert step_errors(switched, always)[200:].mean() < 0.25 * step_errors(stayed, always)[200:].mean()


def test_from_adam_carries_wrappers_and_starts_clipping_at_the_same_step():
    def wrapped(factory, **options):
        inner = optax.chain(
            optax.clip(1.0), optax.inject_hyperparams(factory)(lambda count: 0.1 / (1 + count), **options)
        )
        return optax.MultiSteps(optax.masked(inner, {"kernel": True, "bias": False}), 2)

    adam, ours = wrapped(optax.adamw), wrapped(ab.adablock_clip, base_learning_rate=0.1, eps=1e-3)
    params, old = take_steps(optax.GradientTransformation(adam.init, jax.jit(adam.update)), tree(), range(25))
    state = ab.from_adam(old, ours.init(params))
    chex.assert_trees_all_equal(*relative((state.mini_step, state.acc_grads), (old.mini_step, old.acc_grads)))
    injected = ours.update(tree(), state, params)[1].inner_opt_state.inner_state[1]
    assert injected.hyperparams["learning_rate"] == pytest.approx(0.1 / 13)
    assert injected.hyperparams["eps"] == pytest.approx(1e-3)
    assert [int(stage.count) for stage in injected.inner_state[:2]] == [11, 13]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (optax.sgd(0.1), ab.adablock(0.1), "`adam_state` holds no"),
        (optax.adam(0.1), optax.adam(0.1), "`fresh_state` holds no"),
        (optax.adam(0.1), optax.MultiSteps(ab.adablock(0.1), 2), "same wrappers"),
    ],
)
def test_from_adam_refuses_other_states(old, new, message):
    with pytest.raises(ValueError, match=message):
        ab.from_adam(old.init(tree()), new.init(tree()))


def test_from_adam_names_a_leaf_that_differs():
    old = optax.adam(0.1).init(tree())
    for params in ({"kernel": tree()["kernel"]}, tree() | {"bias": jnp.ones(4)}):
        with pytest.raises(ValueError, match="'bias'"):
            ab.from_adam(old, ab.adablock(0.1).init(params))


@pytest.mark.parametrize("name", ["adablock_clip", "block_amsgrad", "ada_fd"])
@pytest.mark.matrix
def test_an_ensembles_figures_are_its_members(name):
    tx, gradients = make(name), jnp.stack([correlated(20, seed) for seed in (0, 2)])
    states = jax.vmap(lambda own: jax.lax.scan(lambda s, g: tx.update(g, s, g)[::-1], tx.init(own[0]), own)[0])(
        gradients
    )
    single = tx.init({"beside": jnp.ones((6, 3))})
    found = ab.diagnostics((states, single), block_size=4)
    found = {key: value for key, value in found.items() if not key.startswith("beside")}
    members = [ab.diagnostics(run(tx, own)[1], block_size=4) for own in gradients]
    chex.assert_trees_all_close(found, jax.tree.map(lambda *x: jnp.stack(x), *members), rtol=1e-3, atol=1e-4)


def test_switching_an_ensemble_says_to_use_vmap():
    ours, adams = (jax.vmap(tx.init)(jnp.ones((2, 6, 3))) for tx in (ab.adablock(0.1), optax.adam(0.1)))
    for switch, state in ((ab.from_adam, adams), (ab.migrate, ours)):
        with pytest.raises(ValueError, match=r"ensemble.*\(2,\).*jax.vmap"):
            switch(state, ours)
        chex.assert_trees_all_equal_shapes(jax.vmap(switch)(state, ours), ours)
