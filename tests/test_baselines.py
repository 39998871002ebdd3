"""Each baseline against its formula, written out densely in float64."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.baselines import adagrad
from benchmarks.baselines.fd_son import fd_son
from benchmarks.baselines.ggt import scale_by_ggt
from benchmarks.baselines.kfac import fisher_factors, scale_by_kfac
from benchmarks.baselines.normuon import scale_by_neuron
from benchmarks.baselines.plain_adablock import plain_adablock
from benchmarks.baselines.radagrad import project, radagrad
from benchmarks.baselines.shampoo import scale_by_shampoo
from benchmarks.baselines.soap import scale_by_soap
from benchmarks.baselines.tonga import scale_by_tonga
from benchmarks.timing.sketch import SIZE, svd_form
from tests import reference
from tests.helpers import normal, relative, run, step_errors

MATRICES, VECTORS = normal(25, 4, 4), normal(25, 9)


def assert_steps(tx, gradients, expected, first=0):
    assert step_errors(run(tx, gradients)[0][first:], list(expected)[first:]).max() < 2e-3


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * (values + 1e-6 * values[-1]) ** exponent @ vectors.T


def test_shampoo():
    def expected(m=0, v=0, left=0, right=0):
        for t, g in enumerate(MATRICES.astype(float), start=1):
            m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
            left, right = 0.99 * left + 0.01 * g @ g.T, 0.99 * right + 0.01 * g.T @ g
            if t < 4 or t % 4 == 0:
                roots = power(left, -0.25), power(right, -0.25)
            direction, adam = roots[0] @ m @ roots[1], m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.99**t))
            yield direction * np.linalg.norm(adam) / np.linalg.norm(direction)

    assert_steps(scale_by_shampoo(every=4), MATRICES, expected(), first=1)


@pytest.mark.parametrize("nesterov", [0, 1])
def test_soap(nesterov):
    def expected(m=0, v=0):
        g = MATRICES[0].astype(float)
        sides = [0.01 * g @ g.T, 0.01 * g.T @ g]
        bases = [np.linalg.eigh(side)[1][:, ::-1] for side in sides]
        yield 0 * g
        for t, g in enumerate(MATRICES[1:].astype(float), start=1):
            rotation = np.kron(*bases)
            m, v = 0.9 * m + 0.1 * g.ravel(), 0.99 * v + 0.01 * (g.ravel() @ rotation) ** 2
            ahead = 0.9 * m / (1 - 0.9 ** (t + 1)) + 0.1 * g.ravel() / (1 - 0.9**t) if nesterov else m / (1 - 0.9**t)
            yield (rotation @ (ahead @ rotation / np.sqrt(v / (1 - 0.99**t)))).reshape(4, 4)
            sides = [0.99 * sides[0] + 0.01 * g @ g.T, 0.99 * sides[1] + 0.01 * g.T @ g]
            if t < 10 or t % 5 == 0:
                orders = [np.argsort(-np.diag(q.T @ side @ q)) for side, q in zip(sides, bases, strict=True)]
                v = v.reshape(4, 4)[np.ix_(*orders)].ravel()
                bases = [np.linalg.qr(sides[n] @ bases[n][:, orders[n]])[0] for n in range(2)]

    assert_steps(scale_by_soap(every=5, nesterov=nesterov), MATRICES, expected(), first=1)


def test_ggt():
    def expected(m=0):
        for t, g in enumerate(VECTORS.astype(float), start=1):
            m, window = 0.9 * m + 0.1 * g, VECTORS[max(0, t - 4) : t].astype(float)
            yield np.linalg.solve(reference.matrix_root(window.T @ window) + 0.1 * np.eye(9), m)

    assert_steps(scale_by_ggt(4, eps=0.1), VECTORS, expected())


def test_tonga():
    def unit(gradients, covariance=0):
        for g in gradients.astype(float):
            covariance = 0.9 * covariance + np.outer(g, g)
            yield 0.5 * np.linalg.solve(covariance + 0.5 * np.eye(4), g)
            values, vectors = np.linalg.eigh(covariance)
            covariance = vectors[:, -2:] * values[-2:] @ vectors[:, -2:].T

    assert_steps(scale_by_tonga(2, 0.9, 0.5), MATRICES, np.stack([list(unit(MATRICES[..., n])) for n in range(4)], -1))


def test_kfac_solves_the_damped_kronecker_product():
    a, s = (x.T @ x for x in (normal(9, 5), normal(9, 3, seed=1)))
    gradients, tx = {"layer": {"kernel": normal(2, 2, 3), "bias": normal(3)}}, scale_by_kfac(0.1, max_norm=0.01)
    found, _ = tx.update(gradients, tx.init(gradients), factors={"layer": (a, s)})
    flat = [np.append(tree["layer"]["kernel"], tree["layer"]["bias"]) for tree in (found, gradients)]
    natural = np.linalg.solve(np.kron(a, s) + 0.1 * np.eye(15), flat[1])
    chex.assert_trees_all_close(*relative(flat[0], 0.01 * natural / np.sqrt(natural @ flat[1])), rtol=0, atol=1e-3)


def test_kfac_factors_give_the_fisher_matrix_of_a_softmax_layer():
    class Model(nn.Module):
        @nn.compact
        def logits(self, x):
            return nn.Conv(3, (2, 2), padding="VALID", name="only")(x)[:, 0, 0]

    image, key = normal(1, 2, 2, 2), jax.random.key(0)
    variables = Model().init(key, image, method="logits")
    a, s = fisher_factors(Model(), variables, {"image": np.repeat(image, 20_000, 0)}, key)["factors"]["only"]
    p, x = np.asarray(jax.nn.softmax(Model().apply(variables, image, method="logits")[0])), np.append(image, 1)
    chex.assert_trees_all_close(
        *relative(np.kron(a, s), np.kron(np.outer(x, x), np.diag(p) - np.outer(p, p))), rtol=0, atol=0.03
    )


@pytest.mark.parametrize("name", ["diagonal", "full"])
def test_adagrad_under_both_rules(name):
    outers = np.cumsum(VECTORS[:, :, None] * VECTORS[:, None].astype(float), axis=0)
    metrics = [0.3 * np.eye(9) + reference.matrix_root(x if name == "full" else np.diag(np.diag(x))) for x in outers]
    metric = getattr(adagrad, name)(0.3)
    for rule, vectors, start in ((adagrad.mirror_descent, VECTORS, 0), (adagrad.dual_averaging, VECTORS.cumsum(0), 1)):
        assert_steps(rule(metric, 2.0), VECTORS, -2 * np.linalg.solve(metrics, vectors[..., None]) - start, first=9)


def test_radagrad():
    projection = np.stack([project(column, 4) for column in jnp.eye(9)], 1)
    np.testing.assert_allclose(projection @ projection.T, 9 / 4 * np.eye(4), atol=1e-5)

    def expected():
        for t, g in enumerate(VECTORS, start=1):
            basis, values, _ = np.linalg.svd(
                VECTORS[:t].T.astype(float) @ VECTORS[:t] @ projection.T, full_matrices=False
            )
            yield basis @ (g @ basis / (np.sqrt(values) + 0.3)) + g - basis @ (g @ basis)

    assert_steps(adagrad.mirror_descent(radagrad(0.3, 4), -1.0), VECTORS, expected(), first=4)


def test_fd_son():
    sketches = reference.frequent_directions(VECTORS * (2 * np.arange(1, 26)[:, None] ** 0.5) ** -0.5, 4)
    expected = [-np.linalg.solve(0.3 * np.eye(9) + s[1], g) for s, g in zip(sketches, VECTORS, strict=True)]
    assert_steps(fd_son(2.0, 0.3, 4), VECTORS, expected)


def test_the_slow_forms_that_speed_is_measured_against():
    expected = reference.directions(MATRICES, reference.runs((4, 4), 4, 1), bounds=lambda t: (0.9, 1.1))
    assert_steps(plain_adablock(-1.0, 4, (0.9, 1.1)), MATRICES, expected, first=6)
    gradients = normal(30, 25)
    metrics = [metric for metric, *_ in reference.frequent_directions(gradients, SIZE)]
    for transposed in (False, True):
        assert_steps(svd_form(-1.0, 1.0, transposed), gradients, np.linalg.solve(metrics, gradients[..., None]))


def test_normuons_columns():
    def expected():
        squares = 0
        for g in MATRICES.astype(float):
            squares = 0.9 * squares + 0.1 * (g**2).mean(0)
            even = g / np.sqrt(squares)
            yield 0.2 * 4 * even / np.linalg.norm(even)

    assert_steps(scale_by_neuron(0.9), MATRICES, expected())
