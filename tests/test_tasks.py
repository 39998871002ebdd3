"""The benchmarks' tasks: language models, physics, LoRA, splats and GANs. And the count of traffic between devices."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks import language, niches
from benchmarks.harness.training import Setting, Task
from benchmarks.tasks import gan, gpt2, lora, modern, physics, splats
from benchmarks.timing import growth, traffic
from tests.helpers import normal, relative


@pytest.mark.parametrize("name", language.FIELD)
def test_a_language_contenders_step_keeps_its_types(name):
    split, setting = {"text": np.arange(72).reshape(8, 9) % 5}, Setting(language.FIELD[name].knobs, 1)
    trainer = language.SMALL.trainers(Task(modern.Transformer(5, 8, 1, 4), split, split, split, 4))[name]
    before = jax.eval_shape(trainer.start, setting)
    after, _ = jax.eval_shape(trainer.step, before, split, 0, setting)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), after) == jax.tree.map(lambda x: (x.shape, x.dtype), before)


def test_the_transformer_sees_no_later_token():
    model, text = modern.Transformer(5, 8, layers=1, head_size=4), np.arange(9)[None] % 5
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), {"text": text}, False)

    @jax.jit
    def hidden(text):
        _, seen = model.apply(variables, {"text": text}, False, capture_intermediates=True)
        return seen["intermediates"]["Layer_0"]["__call__"][0][0]

    changed = np.abs(hidden(text) - hidden(np.where(np.arange(9) == 4, 0, text))).max(1) > 0
    assert changed.tolist() == [False] * 4 + [True] * 4


def test_rotary_scores_depend_only_on_the_distance():
    query, key = (modern.rotate(np.broadcast_to(normal(8, seed=seed), (6, 8))) for seed in (0, 1))
    scores = query @ key.T
    chex.assert_trees_all_close(*relative(scores[1:, 1:], scores[:-1, :-1]), rtol=0, atol=1e-5)
    assert np.ptp(scores[0]) > 0.1


def test_the_known_solutions_solve_their_equations():
    """By central differences in float64."""
    points, h = np.random.default_rng(0).uniform(-0.9, 0.9, (50, 2)), 1e-4

    def derivatives(u, step):
        ahead, behind = u(points + step), u(points - step)
        return (ahead - behind) / (2 * h), (ahead - 2 * u(points) + behind) / h**2

    u = physics.EQUATIONS["burgers"].solution
    (along_x, twice_along_x), (along_t, _) = derivatives(u, [h, 0]), derivatives(u, [0, 2 * h])
    assert np.abs(along_t + u(points) * along_x - 0.1 / np.pi * twice_along_x).max() < 1e-3
    edges = np.array([[-1, 0.3], [1, 0.3], [0.4, -1]])
    for equation in physics.EQUATIONS.values():
        np.testing.assert_allclose(equation.constrain(edges, 7.0), equation.solution(edges), atol=1e-6)


def test_the_residuals_of_a_polynomial():
    points = normal(20, 2)
    x, y = points.T.astype(float)
    found = {name: own.residual(lambda p: p[:, 0] ** 3 * p[:, 1], points) for name, own in physics.EQUATIONS.items()}
    source = 5 * np.pi**2 * physics.EQUATIONS["poisson"].solution(points.astype(float))
    expected = {"poisson": -6 * x * y - source, "burgers": 2 * x**3 + 3 * x**5 * y**2 - 0.6 / np.pi * x * y}
    waves = physics.EQUATIONS["helmholtz"].solution(points.astype(float))
    expected["helmholtz"] = 6 * x * y + x**3 * y - (1 - np.pi**2 - 16 * np.pi**2) * waves
    chex.assert_trees_all_close(*relative(found, expected), rtol=0, atol=1e-5)


def test_splats_are_gaussians():
    rows, places = normal(splats.SPLATS, 8).astype(float), normal(5, 2, seed=1)
    colours = np.full((5, 3), 0.5)
    for x, y, *log_radii, angle, red, green, blue in rows:
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        precision, offsets = np.linalg.inv(turn * np.exp(log_radii) ** 2 @ turn.T), places - [x, y]
        colours += np.outer(np.exp(-((offsets @ precision) * offsets).sum(1) / 2), [red, green, blue])
    batch = {"place": places, "colour": colours + 0.1}
    found = splats.Splats().apply({"params": {"splats": jnp.asarray(rows)}}, batch, False)
    assert found["loss"] == pytest.approx(-20, abs=0.01)


def test_a_bert_layer_ignores_padding_and_an_adapter_starts_at_nothing():
    shapes = {f"attention.self.{part}": (24, 24) for part in ("query", "key", "value")}
    shapes |= {"attention.output.dense": (24, 24), "intermediate.dense": (30, 24), "output.dense": (24, 30)}
    shapes |= {"attention.output.LayerNorm": (24,), "output.LayerNorm": (24,)}
    own = {
        name: (normal(*shape, seed=seed) / 3, normal(shape[0], seed=seed + 9))
        for seed, (name, shape) in enumerate(shapes.items())
    }

    def dense(name, x):
        return x @ own[name][0].T + own[name][1]

    def norm(name, x):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * own[name][0] + own[name][1]

    hidden = normal(1, 5, 24)
    x = hidden[0, :3].astype(float)
    for _ in lora.ADAPTED:
        q, k, v = (dense(f"attention.self.{part}", x).reshape(3, 12, 2) for part in ("query", "key", "value"))
        weights = scipy.special.softmax(np.einsum("ihd,jhd->hij", q, k) / 2**0.5, -1)
        attended = np.einsum("hij,jhd->ihd", weights, v).reshape(3, 24)
        x = norm("attention.output.LayerNorm", x + dense("attention.output.dense", attended))
        wide = dense("intermediate.dense", x)
        x = norm("output.LayerNorm", x + dense("output.dense", wide * scipy.special.ndtr(wide)))
    weights = {
        f"encoder.layer.{layer}.{name}.{kind}": array
        for layer in lora.ADAPTED
        for name, pair in own.items()
        for kind, array in zip(("weight", "bias"), pair, strict=True)
    }
    batch = {"hidden": hidden, "mask": np.arange(5)[None] < 3, "target": x.mean(0, keepdims=True)}
    model = lora.Adapted(lora.Bert(weights))
    found, variables = jax.jit(lambda: model.init_with_output(jax.random.key(0), batch, False))()
    assert abs(found["loss"]) < 1e-6
    assert len(variables["params"]) == 6


def test_gpt2_against_numpy(monkeypatch):
    monkeypatch.setattr(gpt2, "LAYERS", 1)
    shapes = {"h.0.attn.c_attn": (24, 72), "h.0.attn.c_proj": (24, 24), "h.0.mlp.c_fc": (24, 30)}
    shapes |= {"h.0.mlp.c_proj": (30, 24), "h.0.ln_1": (24,), "h.0.ln_2": (24,), "ln_f": (24,)}
    shapes |= {"wte": (7, 24), "wpe": (9, 24)}
    weight = {name: normal(*shape, seed=seed) / 3 for seed, (name, shape) in enumerate(shapes.items())}
    bias = {name: normal(shape[-1], seed=seed + 9) / 3 for seed, (name, shape) in enumerate(shapes.items())}

    def dense(name, x):
        return x @ weight[name] + bias[name]

    def norm(name, x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight[name] + bias[name]

    text = np.array([3, 1, 4, 1, 5])
    x = weight["wte"][text[:-1]].astype(float) + weight["wpe"][:4]
    q, k, v = dense("h.0.attn.c_attn", norm("h.0.ln_1", x)).reshape(4, 3, 12, 2).swapaxes(0, 1)
    scores = np.where(np.tri(4), np.einsum("ihd,jhd->hij", q, k) / 2**0.5, -np.inf)
    x += dense("h.0.attn.c_proj", np.einsum("hij,jhd->ihd", scipy.special.softmax(scores, -1), v).reshape(4, 24))
    wide = dense("h.0.mlp.c_fc", norm("h.0.ln_2", x))
    x += dense("h.0.mlp.c_proj", wide * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2)
    expected = -scipy.special.log_softmax(norm("ln_f", x) @ weight["wte"].T, 1)[range(4), text[1:]].mean()

    saved = {f"transformer.{name}.weight": own for name, own in weight.items()}
    model = gpt2.Gpt2(gpt2.Pretrained(saved | {f"transformer.{name}.bias": own for name, own in bias.items()}))
    found, _ = jax.jit(lambda: model.init_with_output(jax.random.key(0), {"text": text[None]}, False))()
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


def test_lbfgs_finds_a_least_squares_fit_through_the_trainer():
    class Line(nn.Module):
        @nn.compact
        def __call__(self, batch, train):
            return {"loss": jnp.mean((nn.Dense(1, use_bias=False)(batch["x"]) - batch["y"]) ** 2)}

    split = {"x": normal(16, 3) * np.float32([1, 10, 0.1]), "y": normal(16, 1, seed=1)}
    trainer = niches.CONTESTS[0].trainers(Task(Line(), split, split, split, 16))["L-BFGS"]
    variables, _ = trainer.train(Setting({"rate": 1.0}, 30))
    expected = np.linalg.lstsq(split["x"].astype(float), split["y"])[0]
    chex.assert_trees_all_close(*relative(variables["params"]["Dense_0"]["kernel"], expected), rtol=0, atol=1e-2)


def test_the_frechet_distance_against_a_matrix_root():
    first, second = normal(50, 4), 1 + normal(60, 4, seed=1) @ normal(4, 4, seed=2)
    own, other = np.cov(first.T), np.cov(second.T)
    expected = np.sum((first.mean(0) - second.mean(0)) ** 2) + np.trace(
        own + other - 2 * scipy.linalg.sqrtm(own @ other)
    )
    assert jax.jit(gan.frechet_distance)(first, second) == pytest.approx(expected.real, rel=1e-4)


@pytest.mark.several_devices
def test_traffic_counts_a_loops_every_turn():
    @jax.shard_map(mesh=jax.make_mesh((8,), ("x",), (AxisType.Auto,)), in_specs=P("x"), out_specs=P("x"))
    def seven_sums(x):
        return jax.lax.fori_loop(0, 7, lambda _, x: x + jax.lax.psum(x, "x"), x)

    assert traffic.bytes_received(jax.jit(seven_sums).lower(jnp.ones((8, 5))).compile().as_text()) == 7 * 5 * 4


@pytest.mark.several_devices
def test_adablock_exchanges_nothing_where_muon_does():
    assert growth.exchanged("adablockw", 128, axis=0) == 0
    assert growth.exchanged("Muon", 128, axis=1) == 4 * (1 + 5 * 128**2)  # A norm, and a Gram matrix in each iteration.
