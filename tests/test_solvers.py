"""The solvers' accuracy on hard spectra, their workspace, and their boundary."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adablock_optax as ab
from adablock_optax._src.solvers import eigh
from adablock_optax._src.solvers.native import cpu
from adablock_optax._src.solvers.problem import Operands, Scalars
from tests import reference
from tests.family import every_optimizer, make, tree
from tests.helpers import both_solvers, every_solver, normal, python, step_errors

by_resolvents = pytest.mark.parametrize("solver", ["native", "portable"])


@jax.jit(static_argnames="solver")
def step_from(nu, directions, solver, eps, bounds):
    layout, one = ab.Blocks(directions.shape[-1], 1).layout(directions.shape), jnp.ones((), directions.dtype)
    pending = ab.Pending(directions, one, nu, one, layout, directions.dtype, bounds)
    return ab.precondition(eps, solver=solver).update(pending, ab.PreconditionState(None))[0]


def solve(matrices, directions, solver, eps=0.0, bounds=None):
    """The solve alone, with no limit on the length of its result."""
    nu = np.array([reference.pack(matrix, len(matrix) // 2 + 1) for matrix in matrices], directions.dtype)
    return np.asarray(step_from(nu, directions, solver, eps, bounds))


@every_solver
@pytest.mark.parametrize(("eps", "bounds"), [(0.0, None), (0.03, None), (50.0, None), (1e-3, (1.5, 20.0))])
def test_graded_clustered_and_diagonal_spectra(solver, eps, bounds):
    rng = np.random.default_rng(0)
    spectra = [np.geomspace(1e-3, 1, 12), np.ones(12), np.repeat([0.01, 1], 6), 1 + 1e-6 * np.arange(12)]
    matrices = [reference.with_spectrum(rng, spectrum) for spectrum in spectra] + [np.diag(s) for s in spectra]
    matrices = np.array([*matrices, np.kron(np.eye(3), reference.with_spectrum(rng, spectra[0][::3]))])
    directions = normal(len(matrices), 12)
    for found, matrix, direction in zip(
        solve(matrices, directions, solver, eps, bounds), matrices, directions, strict=True
    ):
        expected, _ = reference.solve(matrix, direction, eps, bounds or (0, np.inf))
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("least", "tolerance"), [(1e-3, 3e-4), (30 * reference.FLOOR32, 6e-3)])
@pytest.mark.parametrize("eps", [0.0, 1e-3, 1.0, 100.0])
@by_resolvents
def test_the_resolvents_error_is_as_documented(solver, least, tolerance, eps):
    values = np.geomspace(least, 0.5, 200)
    spectra = np.stack([values, 1 - values], 1)
    gains = solve(spectra[..., None] * np.eye(2), np.ones_like(spectra, np.float32), solver, eps)
    np.testing.assert_allclose(gains, 1 / (np.sqrt(spectra) + eps), rtol=tolerance)


@every_solver
@pytest.mark.parametrize("bounds", [None, (0.0, 1e9)])
def test_the_floor_holds_within_a_factor_of_two(solver, bounds):
    """Stored matrices drift to slightly negative eigenvalues."""
    rng, least = np.random.default_rng(0), [-5e-6, -1e-6, 0, 1e-7, 1e-6, 1e-5, 3e-5]
    matrices = np.array([reference.with_spectrum(rng, [value, 0.2, 0.3, 0.5]) for value in least])
    directions = np.linalg.eigh(matrices)[1][..., 0].astype(np.float32)
    gains = np.linalg.norm(solve(matrices, directions, solver, bounds=bounds), axis=1)
    assert (np.abs(np.log2(gains * np.sqrt(np.maximum(least, reference.FLOOR32)))) < 1).all()


@both_solvers
@pytest.mark.parametrize("size", [2, 5, 16, 33, 70])
@pytest.mark.parametrize("bounds", [None, (1.5, 8.0)])
@pytest.mark.matrix
def test_float64_is_accurate_on_well_conditioned_blocks(solver, size, bounds, x64):
    rng = np.random.default_rng(0)
    spectra = [np.geomspace(1e-3, 1, size), np.ones(size), 1 + 1e-12 * np.arange(size), rng.uniform(0.01, 1, size)]
    for scale, eps in [(1, 0.0), (1, 1e-8), (1, 1e-6), (1, 0.03), (1, 50.0), (1e-200, 0.0), (1e200, 1e-8)]:
        matrices = np.array([scale * reference.with_spectrum(rng, spectrum) for spectrum in spectra])
        directions = rng.normal(size=(len(spectra), size))
        found = solve(matrices, directions, solver, eps, bounds)
        expected = [
            reference.solve(*pair, eps, bounds or (0, np.inf), floor=0)[0]
            for pair in zip(matrices, directions, strict=True)
        ]
        assert step_errors(found, expected).max() < 1e-9


@pytest.mark.parametrize(("least", "tolerance"), [(1e-9, 1e-9), (30 * reference.FLOOR64, 6e-3)])
@pytest.mark.parametrize("eps", [0.0, 1e-8, 1e-7, 1e-3, 100.0])
@by_resolvents
def test_the_resolvents_error_in_float64_is_as_documented(solver, least, tolerance, eps, x64):
    values = np.geomspace(least, 0.5, 200)
    spectra = np.stack([values, *[(1 - values) / 15] * 15], 1)  # Smaller blocks take QL sweeps.
    gains = solve(spectra[..., None] * np.eye(16), np.ones_like(spectra), solver, eps)
    np.testing.assert_allclose(gains, 1 / (np.sqrt(spectra) + eps), rtol=tolerance)


@every_solver
@pytest.mark.parametrize("bounds", [None, (0.0, 1e12)])
def test_float64_has_its_own_floor(solver, bounds, x64):
    least = reference.FLOOR64 * np.array([-1, 0, 0.1, 1, 10, 30])
    rng = np.random.default_rng(0)
    matrices = np.array([reference.with_spectrum(rng, [value, *[1 / 15] * 15]) for value in least])
    gains = np.linalg.norm(solve(matrices, np.linalg.eigh(matrices)[1][..., 0], solver, bounds=bounds), axis=1)
    assert (np.abs(np.log2(gains * np.sqrt(np.maximum(least, reference.FLOOR64)))) < 1).all()


@every_solver
@pytest.mark.parametrize("rows", [1024, 1030])
def test_the_workspace_does_not_grow_with_the_block_matrices(solver, rows):
    tx, params = ab.adablock(0.1, solver=solver), jax.ShapeDtypeStruct((rows, 4096), jnp.float32)
    compiled = jax.jit(tx.update, donate_argnums=1).lower(params, jax.eval_shape(tx.init, params)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (4 * params.size)  # Dense blocks would be 16 times.


@both_solvers
@pytest.mark.matrix
@pytest.mark.cpu_only
def test_many_large_solves_in_one_jit_do_not_deadlock(solver):
    script = f"""
import jax, jax.numpy as jnp, adablock_optax as ab
tx, params = ab.adablock(-1.0, solver={solver!r}), {{f"w{{n}}": jnp.full((256, 128), n + 1.0) for n in range(8)}}
update, state = jax.jit(tx.update), tx.init(params)
for _ in range(3):
    updates, state = update(params, state)
print(f"{{updates['w7'].mean():.2f}}")
"""
    assert python("-c", script, timeout=200).strip().endswith("0.25")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scalars": (3,)}, "scalars"),
        ({"moment": (8, 3, 2)}, "slots"),
        ({"direction": (8, 4)}, "moment's shape"),
        ({"result": (4, 3)}, "moment's shape"),
        ({"moment": (8, 3, 1), "codes": [np.zeros((8, 3, 1), np.int8)]}, "enough slots"),
        ({"moment": (8, 3, 1), "codes": [np.zeros((8, 3, 2), np.float32)]}, "int8 or int16"),
        ({"axis": 2}, "axis 2"),
        ({"size": 0}, "size"),
        ({"size": 129}, "size"),
    ],
)
@pytest.mark.cpu_only
def test_the_native_boundary_checks_its_buffers(change, message):
    assert ab.solver_in_use() == "native"
    given = {"scalars": (6,), "moment": (8, 3, 3), "direction": (8, 3), "result": (8, 3), "axis": 0, "size": 4} | change
    call = jax.ffi.ffi_call(cpu.TARGET, jax.ShapeDtypeStruct(given["result"], jnp.float32))
    operands = [jnp.ones(given[name]) for name in ("scalars", "moment", "direction")]
    attributes = {name: np.int64(given[name]) for name in ("axis", "size")}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(*operands, *given.get("codes", ()), **attributes, spectrum=False).block_until_ready()


def assert_update_refused(operands, results, message):
    assert ab.solver_in_use() == "native"
    call = jax.ffi.ffi_call(cpu.TARGET, [jax.typeof(array) for array in results])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(*operands, axis=np.int64(0), size=np.int64(4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rates": np.ones(3, np.float32)}, "rates must hold"),
        ({"codes": np.zeros((8, 3, 1), np.int8)}, "enough slots"),
        ({"codes": np.zeros((8, 3, 2), np.int32)}, "int8 or int16"),
        ({"gradient": np.ones((8, 2), np.float32)}, "variance's shape"),
        ({"seeds": np.ones((8, 3), np.int32)}, "uint32"),
        ({}, "aliases"),
    ],
)
@pytest.mark.cpu_only
def test_the_native_boundary_checks_what_it_adds_to(change, message):
    ones, codes = np.ones((8, 3), np.float32), np.zeros((8, 3, 2), np.int8)
    given = {
        "rates": np.ones(5, np.float32),
        "variance": ones,
        "codes": codes,
        "gradient": ones,
        "seeds": np.uint32(ones),
    } | change
    assert_update_refused(given.values(), [ones, codes], message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rates": np.ones(3, np.float32)}, "rates must hold"),
        ({"moment": np.ones((8, 3, 4), np.float32)}, "number of slots"),
        ({"gradient": np.ones((8, 2), np.float32)}, "moment's shape"),
        ({"gradient": np.ones((8, 3), np.int32)}, "dtype"),
        ({}, "alias"),
    ],
)
@pytest.mark.cpu_only
def test_the_native_boundary_checks_the_floats_that_it_adds_to(change, message):
    ones = np.ones((8, 3, 3), np.float32)
    given = {"rates": np.ones(5, np.float32), "moment": ones, "gradient": ones[..., 0]} | change
    assert_update_refused(given.values(), [given["moment"]], message)


@every_optimizer
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.matrix
@pytest.mark.cpu_only
def test_lowers_for_accelerators_with_no_host_callback(name, platform):
    tx = make(name, l1=0.1) if name == "ada_fd" else make(name)
    text = jax.jit(tx.update).trace(tree(), tx.init(tree()), tree()).lower(lowering_platforms=(platform,)).as_text()
    calls = set(re.findall(r"custom_call @(\w+)", text))
    decomposes = (platform == "cuda" and name != "rotated_adam") or bool(re.search("clip|amsgrad|ada_fd", name))
    assert any(re.search("syevd|Eigh|gesvd|geqrf|Qr", call) for call in calls) == decomposes
    assert decomposes or not calls
    assert not any(word in text for word in ("callback", "lapack", cpu.TARGET, "CustomSPMDPartitioning"))


def blocks_in_a_chunk(text, routine):
    """The batch of the one call to this routine, on blocks of 16."""
    (call,) = (line for line in text.splitlines() if routine in line and "custom_call" in line)
    shape = call.split(": (tensor<")[1].split("xf32")[0].split("x")
    return np.prod([int(length) for length in shape]) // 16**2


def lowered_for(platform, sharding=None):
    tx, params = ab.adablock(0.1, solver="eigh"), jax.ShapeDtypeStruct((8192, 8192), jnp.float32, sharding=sharding)
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_gpu_chunks_stay_far_under_cusolvers_limit():
    assert 2**14 < blocks_in_a_chunk(lowered_for("cuda"), "syevd") <= 2**16


@pytest.mark.several_devices
def test_on_an_auto_mesh_a_tpus_limit_is_for_each_device():
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        assert blocks_in_a_chunk(lowered_for("tpu", jax.NamedSharding(mesh, jax.P("x"))), "Eigh") == 8 * 2**14


@pytest.mark.several_devices
@pytest.mark.parametrize("spec", [jax.P(), jax.P("x"), jax.P(None, "x")], ids=str)
def test_on_an_auto_mesh_each_gpu_takes_the_limit_however_the_leaf_is_split(spec, monkeypatch):
    """The GPU's way of chunking is compiled for the CPU, where each device's batch can be read from the program."""
    monkeypatch.setattr(eigh, "chunk_limit", lambda platform, size: 32)
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,)), spec)
    operands = Operands(*(jax.ShapeDtypeStruct(x, jnp.float32, sharding=sharding) for x in [(128, 64), (128, 64, 3)]))
    solve = jax.jit(lambda operands, scalars: eigh.EighSolver().solve(operands, scalars, 4, 0, "cuda"))
    text = solve.lower(operands, Scalars(1.0, 1e-8)).compile().as_text()
    (batch,) = re.findall(r"= \(f32\[([\d,]+),4,4\].*syevd", text)
    assert np.prod([int(length) for length in batch.split(",")]) == 32
