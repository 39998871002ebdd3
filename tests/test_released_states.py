"""Every state that a release saved, pickled or serialized, opens whole and takes the steps that it would have."""

import pickle
import pickletools
import shutil

import chex
import jax
import numpy as np
import pytest
from flax import serialization

import adablock_optax as ab
from tests import reference, released
from tests.family import OPTIONS
from tests.helpers import ROOT, python, relative, run, step_errors
from tests.released import FIXTURES, LEAVES

SINCE_VERSION_2 = {"adablockw-8": 1e-2, "adablockw-16": 1e-3, "adablock_muon-slow": 1e-4}
"""Each with its tolerance. A code may round the other way."""
UNRELEASED = {"rotated_adablock", "rotated_adam"}
"""These have a serialized state, which pins their format, but no release has pickled one."""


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
        *(pytest.param(name, {}, id=name) for name in OPTIONS | SINCE_VERSION_2),
        pytest.param("adablockw-8", {"solver": "eigh"}, marks=pytest.mark.exhaustive),
        pytest.param("adablockw-16", {"solver": "eigh"}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_whole_models_state_resumes_from_every_released_format(name, options):
    """One test takes all the formats, so that they share a compilation."""
    tx, tolerance = released.optimizer(name, **options), SINCE_VERSION_2.get(name, 1e-4)
    versions = [] if name in UNRELEASED else ["v2"] if name in SINCE_VERSION_2 else ["v1", "v2"]

    saved = released.load(FIXTURES / min(versions, default="v2") / "model" / f"{name}.msgpack")
    state = serialization.from_state_dict(jax.eval_shape(tx.init, LEAVES), saved["state"])
    chex.assert_trees_all_equal(*relative(serialization.to_state_dict(state), saved["state"]))
    assert_resumes(tx, state, saved["updates"], tolerance)

    for version in versions:
        saved = unpickled(version)[name]
        assert_resumes(tx, saved["state"], saved["updates"], tolerance)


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
