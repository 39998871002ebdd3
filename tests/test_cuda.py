"""The CUDA solver from Python: chosen after its trial, or given up with one warning.

Most of these tests run its library on the CPU platform, built against an emulation of CUDA.
"""

import dataclasses
import itertools
import re
import subprocess
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import adablock_optax as ab
from adablock_optax._src.basics import messages
from adablock_optax._src.solvers import dispatch, platforms
from adablock_optax._src.solvers.native import cuda, toolchain, trial
from adablock_optax._src.storage import products
from adablock_optax._src.storage.encoding import Rates
from benchmarks.kernels import __main__ as counting
from benchmarks.kernels import library
from tests import reference
from tests.helpers import NATIVE, normal, run, step_errors
from tests.test_sharding import COLLECTIVE, both_meshes, sharded_run

needs_nvcc = pytest.mark.skipif(not toolchain.has_compiler("cuda"), reason="needs nvcc")
TARGETS = (f"emulated_cuda_{number}" for number in itertools.count())


def host_library(path, *arguments):
    command = [*toolchain.compiler("cpu"), "-std=c++17", "-fPIC", "-shared", *toolchain.source_flags()]
    subprocess.run([*command, *arguments, "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    sources = toolchain.SOURCES / "cuda" / "handler.cu", toolchain.SOURCES / "algorithm" / "quadrature.cc"
    path = tmp_path_factory.mktemp("emulated") / "library.so"
    return host_library(path, "-Og", "-fvisibility=hidden", "-I", NATIVE / "emulated", "-x", "c++", *sources)


@pytest.fixture
def use(monkeypatch):
    """Makes a library the only native solver, in a process that has neither tried it nor warned."""

    def use(path):
        solver = cuda.CudaSolver(path=path, platform="cpu", target=next(TARGETS))
        monkeypatch.setattr(dispatch, "CANDIDATES", dispatch.CANDIDATES | {"auto": (solver,), "native": (solver,)})
        monkeypatch.setattr(dispatch, "_warn_once", messages.warn_once())
        return solver

    return use


def lowered(tx, params, platform="cpu"):
    return jax.jit(tx.update).trace(params, tx.init(params)).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("name", "maths"), [("adablock", {}), ("block_amsgrad", {"amsgrad": True})])
@pytest.mark.matrix
def test_auto_takes_a_right_library(use, emulated, name, maths):
    solver, gradients, tx = use(emulated), normal(24, 13, 5), getattr(ab, name)(-1.0, block_size=6)
    updates, _ = run(tx, gradients)
    assert (
        step_errors(updates, reference.directions(gradients, reference.runs((13, 5), 6, 0), **maths))[9:].max() < 1e-3
    )
    assert solver.target in lowered(tx, gradients[0])
    assert ab.solver_in_use(block_size=6) == "native"


@pytest.mark.filterwarnings("error::UserWarning")
def test_auto_takes_it_for_codes_too(use, emulated):
    solver, gradients, tx = use(emulated), normal(24, 13, 5), ab.block_amsgrad(-1.0, block_size=6, nu_bits=16)
    expected = reference.directions(gradients, reference.runs((13, 5), 6, 0), amsgrad=True)
    assert step_errors(run(tx, gradients)[0], expected)[9:].max() < 2e-3
    assert lowered(tx, gradients[0]).count(f"@{solver.target}(") == 2


@pytest.mark.filterwarnings("error::UserWarning")
def test_auto_takes_it_to_update_v(use, emulated):
    solver, gradients, tx = use(emulated), normal(2, 21, 65), ab.block_moments(None, None, block_size=8)
    update, state = jax.jit(lambda gradient, state: tx.update(gradient, state)[1]), tx.init(gradients[0])
    assert solver.target in update.lower(gradients[0], state).as_text()
    found = update(gradients[1], update(gradients[0], state)).nu
    np.testing.assert_allclose(found, reference.packed_sums(gradients, reference.runs((21, 65), 8, 0)), atol=1e-5)


def wrong_on_an_earlier_axis(solver, operands, scalars, size, axis):
    return operands.direction.shape[axis + 1 :] not in [(), (1,)]


def wrong_for_a_singular_v(solver, operands, scalars, size, axis):
    return jnp.any(operands.moment[..., 0] == 0)


def wrong_for_an_indefinite_v(solver, operands, scalars, size, axis):
    return jnp.any(operands.moment[..., 1] > 2 * operands.moment[..., 0] + 1)


def wrong_past_the_scratch(solver, operands, scalars, size, axis):
    whole_blocks = operands.direction.size // operands.direction.shape[axis]
    (given,) = solver.scratch(size, 2 * whole_blocks)
    (enough,) = dataclasses.replace(solver, scratch_share=1).scratch(size, whole_blocks)
    return scalars.bounds is not None and given.size < enough.size


@pytest.mark.parametrize(
    "is_wrong", [wrong_on_an_earlier_axis, wrong_for_a_singular_v, wrong_for_an_indefinite_v, wrong_past_the_scratch]
)
def test_the_trial_covers_what_real_leaves_use(use, emulated, monkeypatch, is_wrong):
    solve = cuda.CudaSolver.solve_locally

    def faulty(*arguments):
        result, peaks = solve(*arguments)
        return jnp.where(is_wrong(*arguments), 1.01, 1) * result, peaks

    monkeypatch.setattr(cuda.CudaSolver, "solve_locally", faulty)
    assert "wrong result for blocks of 4" in use(emulated).obstacle(4)


def test_the_trial_covers_the_cut_of_a_long_step(use, emulated, monkeypatch):
    solve = cuda.CudaSolver.solve_locally

    def uncut(solver, operands, scalars, *placement):
        return solve(solver, operands, scalars._replace(reach=None), *placement)

    monkeypatch.setattr(cuda.CudaSolver, "solve_locally", uncut)
    assert "wrong result for blocks of 4" in use(emulated).obstacle(4)


def test_the_trial_covers_the_lift(use, emulated, monkeypatch):
    """The lift and the repairs each wait for a vote. With the update in plain JAX, only the lift misses its own."""
    monkeypatch.setattr(cuda.CudaSolver, "accumulate_floats_locally", lambda self, *args: products.accumulate(*args))
    assert use(emulated).obstacle(4) is None
    monkeypatch.setenv("EMULATED_CUDA_FAULT", "vote")
    assert "wrong result for blocks of 4" in use(emulated).obstacle(4)


HIDDEN_EDITS = {
    "reset": lambda moment: jnp.where(moment == 0, 1e-20, moment),
    "rounded": lambda moment: jnp.where(moment == 2, 2.000001, moment),
    "new": lambda moment: jnp.where(moment == -1, 0, moment),
}


@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_the_trial_covers_each_repair_in_the_update_of_v(use, emulated, monkeypatch, edit):
    accumulate = cuda.CudaSolver.accumulate_floats_locally

    def unrepaired(solver, arrays, *others):
        return accumulate(solver, (arrays[0], HIDDEN_EDITS[edit](arrays[1])), *others)

    monkeypatch.setattr(cuda.CudaSolver, "accumulate_floats_locally", unrepaired)
    assert "wrong result for blocks of 4" in use(emulated).obstacle(4)


def test_under_vmap_each_leaf_has_its_own_rates(use, emulated):
    solver, gradients, decays = use(emulated), normal(3, 2, 9, 5), np.float32([0.5, 0.75, 0.875])
    assert solver.obstacle(4) is None

    def after_two_steps(gradients, decay):
        moment = jnp.zeros((9, 5, 3))
        for gradient in gradients:
            moment = solver.accumulate_floats_locally((gradient, moment), Rates(decay, 1 - decay), 4, 0)
        return moment

    for found, own, decay in zip(jax.vmap(after_two_steps)(gradients, decays), gradients, decays, strict=True):
        expected = reference.packed_sums(own, reference.runs((9, 5), 4, 0), decay, 1 - decay)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("width", [2, 4], ids=["in bytes", "in words"])
def test_a_library_that_is_wrong_only_for_codes_is_still_used_for_floats(use, emulated, monkeypatch, width):
    use(emulated)
    accumulate = cuda.CudaSolver.accumulate_codes_locally

    def faulty(solver, sample, *others):
        codes = sample.moment.codes
        return sample.moment if codes.shape[-1] * codes.dtype.itemsize == width else accumulate(solver, sample, *others)

    monkeypatch.setattr(cuda.CudaSolver, "accumulate_codes_locally", faulty)
    tx = ab.adablock(0.1, block_size=4, nu_bits=8)
    with pytest.warns(UserWarning, match="using eigh.*wrong result for blocks of 4"):
        assert "emulated_cuda" not in lowered(tx, jnp.ones((4, 3)))
    assert ab.solver_in_use(block_size=4) == "native"


def test_each_kernel_is_tried_once_when_first_needed(use, emulated, monkeypatch):
    tried, fault = [], trial.fault
    monkeypatch.setattr(trial, "fault", lambda *args: tried.append(args[2]) or fault(*args))
    use(emulated)
    groups = ab.Groups(np.repeat([0, 1, 2], [1, 3, 20]))
    for rule in (ab.Blocks(5, 0), ab.Blocks(8, 0), ab.Diagonal(), groups, ab.Blocks(7, 0)):
        tx = ab.adablock(0.1, partition=rule)
        jax.eval_shape(tx.update, jnp.ones(24), tx.init(jnp.ones(24)))
    assert tried == [8, 4, 32]


def test_python_and_cuda_list_the_same_kernels():
    source = (toolchain.SOURCES / "cuda" / "team.h").read_text("utf-8").replace("kMaxSize", "128")
    assert tuple(map(int, re.findall(r"function\(Team<(\d+)", source))) == cuda.KERNEL_SIZES


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.several_devices
@both_meshes
def test_the_trial_runs_under_a_mesh_and_each_device_then_solves_its_own(use, emulated, kind):
    solver, gradients = use(emulated), normal(8, 8, 6)
    tx, mesh = ab.block_amsgrad(-1.0, block_size=4), jax.make_mesh((2,), ("x",), (kind,))
    updates, _, text = sharded_run(tx, gradients, mesh, P(None, "x"))
    expected = reference.directions(gradients, reference.runs((8, 6), 4, 0), amsgrad=True)
    assert step_errors(updates, expected)[6:].max() < 1e-3
    assert solver.target in text
    assert not COLLECTIVE.search(text)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.several_devices
def test_the_trial_runs_inside_shard_map_vmap_and_strict_modes(use, emulated, small_heap):
    use(emulated)
    tx, mesh = ab.adablock(-1.0), jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    step = jax.shard_map(jax.vmap(lambda g: tx.update(g, tx.init(g))[0]), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    with jax.enable_x64(), jax.checking_leaks(), jax.debug_nans():
        np.testing.assert_allclose(jax.jit(step)(jnp.ones((4, 4, 3), jnp.float32)), 0.5, rtol=1e-2)


def test_the_trial_notices_broken_shuffles(use, emulated, monkeypatch):
    monkeypatch.setenv("EMULATED_CUDA_FAULT", "shuffle")
    assert "wrong result for blocks of 32" in use(emulated).obstacle(32)  # Smaller kernels have no shuffles.


def assert_one_warning_and_eigh(cause):
    gradients = {"small": normal(12, 4, 3), "large": normal(12, 6, 3)}  # Two kernels.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        updates, _ = run(ab.adablock(-1.0), gradients)
        assert ab.solver_in_use(block_size=4) == "eigh"
    (message,) = (str(warning.message) for warning in caught)
    assert re.search(f"using eigh.*{cause}.*python -m adablock_optax.build", message)
    for name, own in gradients.items():
        blocks = reference.runs(own.shape[1:], 16, 0)
        assert step_errors(updates[name], reference.directions(own, blocks))[-3:].max() < 1e-3
    with pytest.raises(RuntimeError, match=f"Leaf 'large'.*{cause}"):
        run(ab.adablock(-1.0, solver="native"), gradients)


@pytest.mark.parametrize(("fault", "cause"), [("vote", "wrong result for blocks of 8"), ("launch", "no kernel image")])
def test_a_kernel_that_fails_its_trial(use, emulated, monkeypatch, fault, cause):
    monkeypatch.setenv("EMULATED_CUDA_FAULT", fault)
    use(emulated)
    assert_one_warning_and_eigh(cause)


REFUSED = {
    "stale": ("-UADABLOCK_HANDLER", "-DADABLOCK_HANDLER=adablock_solve", "-DVERSION=1"),
    "refused by XLA as too old": ("-DVERSION=0",),
    "refused by XLA as too new": ("-DVERSION=99",),
}


@pytest.mark.parametrize("cause", ["not built", "cannot be loaded", *REFUSED])
def test_a_library_that_cannot_be_used(use, tmp_path, cause):
    path = tmp_path / "library.so"
    if cause == "cannot be loaded":
        path.write_text("Not a library.")
    elif cause in REFUSED:
        host_library(path, *REFUSED[cause], NATIVE / "refused.cc")
    use(path)
    assert_one_warning_and_eigh(cause)


def test_a_refusal_whose_reason_the_cuda_plugin_loses(tmp_path, monkeypatch):
    register = jax.ffi.register_ffi_target

    def as_the_plugin_does(target, handler, platform):
        if platform == "CUDA":
            raise SystemError("nanobind::detail::nb_func_error_except(): exception could not be translated!")
        register(target, handler, platform)

    monkeypatch.setattr(jax.ffi, "register_ffi_target", as_the_plugin_does)
    path = host_library(tmp_path / "library.so", "-DVERSION=0", NATIVE / "refused.cc")
    obstacle = cuda.CudaSolver(path, target=next(TARGETS), needs_device=False).obstacle(4)
    assert re.search(r"too old: it was built for version 0\.0 .*python -m adablock_optax.build", obstacle)


@pytest.mark.parametrize(
    ("platform", "options", "cause"),
    [
        ("cuda", {"block_size": 129}, "blocks of up to 128"),
        ("cuda", {"dtype": "float64"}, "takes float32"),
        ("other", {}, "radablock"),
    ],
)
def test_on_a_gpu_eigh_warns_however_small_the_leaf(monkeypatch, x64, platform, options, cause):
    monkeypatch.setattr(platforms, "backend_platform", lambda: platform)
    monkeypatch.setattr(dispatch, "_warn_once", messages.warn_once())
    with pytest.warns(UserWarning, match=cause) as caught:
        assert [ab.solver_in_use(**options) for _ in range(2)] == ["eigh", "eigh"]
    assert len(caught) == 1


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The real library for an H100, and the compiler's report."""
    folder = tmp_path_factory.mktemp("cuda")
    report = toolchain.build("cuda", folder, ("-Xptxas=-v",), architectures=(90,))
    return toolchain.library_path("cuda", folder), report


@needs_nvcc
@pytest.mark.exhaustive
@pytest.mark.toolchain
def test_blocks_of_up_to_64_stay_in_registers_and_every_kernel_fits_a_t4(compiled):
    pattern = r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill.*\n.*?(\d+) bytes smem"
    kernels = re.findall(pattern, compiled[1])
    assert len(kernels) == 4 * len(cuda.KERNEL_SIZES) + 1
    assert all(stack == spilled == "0" for name, stack, spilled, _ in kernels if "TeamILi128E" not in name)
    assert max(int(shared) for *_, shared in kernels) <= 48 * 1024


@needs_nvcc
@pytest.mark.skipif(not all(map(library.tool, library.TOOLS)), reason="needs cuobjdump and nvdisasm")
@pytest.mark.exhaustive
@pytest.mark.toolchain
def test_the_machine_code_is_right_and_within_its_instructions(compiled):
    """`costs` raises unless the simulated machine code agrees with float64."""
    costs = counting.costs(compiled[0], sizes=(16, 32))
    for along_last_axis in (False, True):
        assert (
            costs[16, 8, along_last_axis][0].instructions <= 450
            and costs[16, 8, along_last_axis][1].instructions <= 650
        )
        (update, solve), (_, larger_solve) = costs[16, 32, along_last_axis], costs[32, 32, along_last_axis]
        assert (update.bytes, solve.bytes) == pytest.approx((4 * (2 * 9 + 1), 4 * (9 + 2)), abs=0.1)  # V has 9 slots.
        assert 2 * 9 < update.instructions <= 200
        assert 16**2 * 2 / 3 < solve.instructions <= 650
        assert 32**2 * 2 / 3 < larger_solve.instructions <= 1900


@needs_nvcc
@pytest.mark.skipif(platforms.local_device("cuda") is not None, reason="there is a GPU")
@pytest.mark.toolchain
def test_with_no_gpu_to_check_on_only_native_lowers_to_the_kernel(compiled, monkeypatch):
    for name in ("auto", "native"):
        on_cpu, on_gpu, *_ = dispatch.CANDIDATES[name]
        solver = dataclasses.replace(on_gpu, path=compiled[0], target="compiled_cuda")
        monkeypatch.setitem(dispatch.CANDIDATES, name, (on_cpu, solver))
        text = lowered(ab.block_amsgrad(0.1, solver=name), jnp.ones((32, 40)), "cuda")
        assert ("compiled_cuda" in text, "syevd" in text) == (name == "native", name == "auto")


def test_xla_is_told_that_a_cuda_graph_may_hold_the_call(emulated, tmp_path):
    source = tmp_path / "traits.cc"
    source.write_text("""
        #include "xla/ffi/api/c_api.h"
        extern "C" XLA_FFI_Error* ADABLOCK_HANDLER(XLA_FFI_CallFrame*);
        int main() {
          XLA_FFI_Metadata metadata = {XLA_FFI_Metadata_STRUCT_SIZE};
          XLA_FFI_Metadata_Extension request = {
              {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
          XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, &request.extension_base};
          return ADABLOCK_HANDLER(&frame) || !(metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
        }
    """)
    program = tmp_path / "traits"
    subprocess.run([*toolchain.compiler("cpu"), *toolchain.source_flags(), source, emulated, "-o", program], check=True)
    assert subprocess.run([program]).returncode == 0
