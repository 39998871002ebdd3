"""Every state that a release saved, pickled or serialized, opens whole and takes the steps that it would have."""

import pickle
import pickletools
import shutil

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization, traverse_util

import adablock_optax as ab
from tests import reference, released
from tests.family import OPTIONS
from tests.helpers import ROOT, python, relative, run, size_ratios, step_errors
from tests.released import FIXTURES, LEAVES

SINCE_VERSION_2 = {"adablockw-8": 1e-2, "adablockw-16": 1e-3, "adablock_muon-slow": 1e-4}
"""Each with its tolerance. A code may round the other way."""
ROTATED = "rotated_adam", "rotated_adablock", "rotated_adablock-wrapped"
"""These came with version 3, and open through `migrate`."""


def unpickled(version):
    return pickle.loads((FIXTURES / version / "model.pickle").read_bytes())


def assert_resumes(tx, state, expected, tolerance):
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, jax.eval_shape(tx.init, LEAVES))
    gradients = released.load(FIXTURES / "v1" / "model" / "gradients.msgpack")["after"]
    _, updates = released.take_steps(tx, state, gradients)
    chex.assert_trees_all_close(*relative(updates.pop("half"), expected.pop("half")), rtol=0, atol=2**-7)
    chex.assert_trees_all_close(*relative(updates, expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(pytest.param(name, {}, id=name) for name in OPTIONS | SINCE_VERSION_2 if name not in ROTATED),
        pytest.param("adablockw-8", {"solver": "eigh"}, marks=pytest.mark.exhaustive),
        pytest.param("adablockw-16", {"solver": "eigh"}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_whole_models_state_resumes_from_every_released_format(name, options):
    """One test takes all the formats, so that they share a compilation."""
    tx, tolerance = released.optimizer(name, **options), SINCE_VERSION_2.get(name, 1e-4)
    versions = ["v2"] if name in SINCE_VERSION_2 else ["v1", "v2"]

    saved = released.load(FIXTURES / min(versions) / "model" / f"{name}.msgpack")
    state = serialization.from_state_dict(jax.eval_shape(tx.init, LEAVES), saved["state"])
    chex.assert_trees_all_equal(*relative(serialization.to_state_dict(state), saved["state"]))
    assert_resumes(tx, state, saved["updates"], tolerance)

    for version in versions:
        saved = unpickled(version)[name]
        assert_resumes(tx, saved["state"], saved["updates"], tolerance)


@pytest.mark.parametrize("name", ROTATED)
def test_a_rotation_of_version_3_opens_whole_however_it_was_saved(name):
    tx, saved = released.optimizer(name), unpickled("v3")[name]
    state = ab.migrate(saved["state"], tx.init(LEAVES))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, jax.eval_shape(tx.init, LEAVES))

    plain = released.load(FIXTURES / "v3" / "model" / f"{name}.msgpack")["state"]
    slashed = traverse_util.unflatten_dict(traverse_util.flatten_dict(plain, keep_empty_nodes=True, sep="/"), "/")
    with ocp.StandardCheckpointer() as checkpointer:
        from_orbax = checkpointer.restore(FIXTURES / "v3" / "model.orbax")[name]
    for other in (plain, slashed, from_orbax):
        chex.assert_trees_all_equal(ab.migrate(other, tx.init(LEAVES)), state)

    # The rotation comes first in its chain, and all else is as it was: the moments, the schedule and the wrapper.
    old_chain, chain = (own.inner_state[1] if "wrapped" in name else own for own in (saved["state"], state))
    (old, *old_rest), (new, *rest) = old_chain, chain
    chex.assert_trees_all_equal((new.steps, new.inner_state, rest), (old.steps, old.inner_state, old_rest))
    for path, sides in old.bases.items():
        for key, basis in sides.items():
            module, leaf = path.split("/")
            vectors, gram = (
                getattr(new, key.split("_")[0])[module][leaf].ravel()[: 2 * basis.size].reshape(2, *basis.shape)
            )
            np.testing.assert_array_equal(vectors, basis)
            expected = np.float64(basis).T @ old.grams[path][key] @ basis
            np.testing.assert_allclose(gram, old.scales[path] * expected / np.trace(expected), atol=1e-5)

    # The bases go on by another rule, so the next steps are near the release's and not equal to them.
    _, updates = released.take_steps(tx, state, released.load(FIXTURES / "v1" / "model" / "gradients.msgpack")["after"])
    found, expected = (
        np.hstack([np.float64(x).reshape(3, -1) for x in jax.tree.leaves(own)]) for own in (updates, saved["updates"])
    )
    assert step_errors(found, expected)[0] < 0.5
    assert np.abs(size_ratios(found, expected) - 1).max() < 0.2


@pytest.mark.parametrize("protocol", [0, 1])
def test_a_rotation_of_version_3_opens_from_the_oldest_pickle_protocols(protocol):
    tx, state = released.optimizer("rotated_adam"), unpickled("v3")["rotated_adam"]["state"]
    as_released = tuple.__new__(ab.RotationState, state[0]), *state[1:]  # That class then had these five fields.
    found = ab.migrate(pickle.loads(pickle.dumps(as_released, protocol)), tx.init(LEAVES))
    chex.assert_trees_all_equal(found, ab.migrate(state, tx.init(LEAVES)))


@pytest.mark.parametrize("name", ["rotated_adam", "rotated_adablock"])
def test_one_call_opens_a_rotation_of_version_3_and_removes_a_rotated_leaf(name):
    tx, state = released.optimizer(name), unpickled("v3")[name]["state"]
    assert "dense/kernel" in state[0].bases
    kept = {key: leaves for key, leaves in LEAVES.items() if key != "dense"}
    found, whole = (ab.migrate(state, tx.init(params)) for params in (kept, LEAVES))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, jax.eval_shape(tx.init, kept))
    for field in ("outputs", "mu", "nu", *["inputs"] * (name == "rotated_adam")):
        expected = {key: optax.tree.get(whole, field)[key] for key in kept}
        chex.assert_trees_all_equal(optax.tree.get(found, field), expected)


def test_a_rotation_of_version_3_says_that_it_needs_migrate():
    with pytest.raises(ValueError, match=r"version 3\. Open it with ab\.migrate"):
        released.optimizer("rotated_adam").update(LEAVES, unpickled("v3")["rotated_adam"]["state"])


@pytest.mark.parametrize("name", released.THIN_OPTIMIZERS)
def test_the_moments_of_thin_stacks_in_version_3_leave_the_bases_that_are_no_longer_kept(name):
    tx, saved = released.THIN_OPTIMIZERS[name](), pickle.loads((FIXTURES / "v3" / "thin.pickle").read_bytes())[name]
    state = ab.migrate(saved, tx.init(released.THIN))
    old = saved[0] if name == "rotated_adam" else saved
    for leaf, key in (("stack", "outputs_2"), ("depthwise", "inputs_0_1_2")):
        basis = np.float64(old.bases[leaf][key])
        for field, power in (("mu", 1), ("nu", 2)):
            before, after = (optax.tree.get(own, field)[leaf].squeeze() for own in (old.inner_state, state))
            before, after = (x if leaf == "stack" else x.reshape(25, -1).T for x in (before, after))
            np.testing.assert_allclose(after, np.einsum("cij,cj->ci", basis**power, before), atol=1e-5)


def test_pickled_axes_open():
    assert unpickled("v2")["axes"] == released.axes()
    assert unpickled("v2")["axes"].to_json() == released.axes().to_json()


def test_a_new_pickle_names_no_private_module():
    states = unpickled("v2"), jax.device_get(ab.rotated_adam(0.1).init(LEAVES))
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(states)) if isinstance(word, str)}
    assert {word for word in words if word.startswith("adablock_optax")} == {"adablock_optax"}
    assert {name for name in ab.__all__ if name.endswith("State")} <= words


def test_released_pickles_open_first_thing_in_a_process_and_after_a_file_has_moved(tmp_path):
    package = shutil.copytree(ROOT / "adablock_optax", tmp_path / "adablock_optax")
    (package / "_src/stages/clip.py").rename(package / "_src/stages/moved.py")
    for path in package.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("stages.clip import", "stages.moved import"), "utf-8")
    program = """
import pickle, sys
saved = pickle.load(open(sys.argv[1], "rb"))
print(type(saved["adablock_clip"]["state"][1]).__name__, "adablock_optax._src.stages.moved" in sys.modules)
"""
    for version in ("v1", "v2"):
        assert python("-c", program, FIXTURES / version / "model.pickle", cwd=tmp_path) == "ClipSpectrumState True\n"


# Each fixture is the state after the first 12 of its 16 gradients. They are never written again.
RULES = {
    "runs": ab.Blocks(4, 0),
    "two_axes": ab.Blocks(5, (1, 0)),
    "groups": ab.Groups(np.arange(18).reshape(6, 3) % 4),
}
BLOCKS = {
    "runs": reference.runs((6, 3), 4, 0),
    "two_axes": reference.runs((6, 3), 5, (1, 0)),
    "groups": reference.groups(np.arange(18) % 4),
    "default": reference.runs((6, 3), 6, 0),
}
BLOCK_FIXTURES = {
    "adablock": (ab.adablock(1.0, partition=RULES["runs"]), "runs", {}),
    "adablockw": (ab.adablockw(lambda count: 1.0, weight_decay=1e-9), "default", {}),
    "block_amsgrad": (ab.block_amsgrad(1.0, partition=RULES["two_axes"]), "two_axes", {"amsgrad": True}),
    "block_adagrad": (
        ab.block_adagrad(1.0, partition=RULES["groups"]),
        "groups",
        {"b1": 0, "b2": None, "correct": False},
    ),
    "radablock_clip": (
        ab.radablock_clip(1.0, final_learning_rate=1.0, gamma=1.0, partition=RULES["runs"]),
        "runs",
        {"bounds": lambda t: (1 - 1 / (t + 1), 1 + 1 / t)},
    ),
}
SKETCH_FIXTURES = {
    "ada_fd": ab.ada_fd(1.0, 4, compensate=True),
    "ada_fd_dual_averaging": ab.ada_fd_dual_averaging(1.0, 4),
}


def resumed(name, tx):
    saved = serialization.msgpack_restore((FIXTURES / "v1" / f"{name}.msgpack").read_bytes())
    state = serialization.from_state_dict(tx.init(saved["gradients"][0]), saved["state"])
    chex.assert_trees_all_equal(*relative(serialization.to_state_dict(state), saved["state"]))
    return saved["gradients"], run(tx, saved["gradients"][12:], state)[0]


@pytest.mark.parametrize("name", BLOCK_FIXTURES)
def test_version_1_block_state_resumes(name):
    tx, blocks, maths = BLOCK_FIXTURES[name]
    gradients, found = resumed(name, tx)
    assert step_errors(found, -reference.directions(gradients, BLOCKS[blocks], **maths)[12:]).max() < 1e-3


@pytest.mark.parametrize("name", SKETCH_FIXTURES)
def test_version_1_sketch_resumes(name):
    gradients, found = resumed(name, SKETCH_FIXTURES[name])
    flat, mirror = gradients.reshape(16, -1), name == "ada_fd"
    metrics = [metric for metric, *_ in reference.frequent_directions(flat, 4, compensate=mirror)]
    expected = -np.linalg.solve(metrics, (flat if mirror else flat.cumsum(0))[..., None])
    assert step_errors(found, expected[12:]).max() < 1e-3
