"""What a program or a pickle from commit bf25bad imports is still there."""

import pickle

import pytest

import adablock_optax as ab
from tests.helpers import python

HOMES = {
    "aliases.adablock": "adablock adablock_clip adablockw scale_by_adablock",
    "aliases.orthogonal": "adablock_muon",
    "aliases.other_moments": "block_adabelief block_adafom block_adagrad block_amsgrad block_rmsprop",
    "aliases.randomized": "radablock radablock_clip radablockw",
    "inspection": "diagnostics",
    "partitions.choosers": "Chooser by_path fan_in paper_partition",
    "partitions.describe": "Description describe",
    "partitions.rules": "Blocks Diagonal Full Groups Rule",
    "sketch.ada_fd": "AdaFDState ada_fd ada_fd_dual_averaging scale_by_ada_fd",
    "solvers.dispatch": "solver_in_use",
    "stages.clip": "ClipSpectrumState clip_spectrum",
    "stages.mask": "RandomLayerMaskState random_layer_mask",
    "stages.moments": "BlockMomentsState block_moments",
    "stages.pending": "Pending check_pending",
    "stages.precondition": "PreconditionState precondition",
    "switching": "from_adam",
}


@pytest.mark.parametrize("module", HOMES)
def test_a_pickle_finds_each_name_in_its_released_module(module):
    for name in HOMES[module].split():
        reference_to_global = f"cadablock_optax.{module}\n{name}\n.".encode()
        assert pickle.loads(reference_to_global) is getattr(ab, name)


def test_every_form_of_import_works_first_thing_in_a_process():
    program = """
from adablock_optax.stages.pending import Pending
import adablock_optax.partitions.layouts as layouts
from adablock_optax import checks
from adablock_optax.solvers import dispatch
import adablock_optax as ab
print(Pending is ab.Pending, isinstance(ab.Full().layout((2,)), layouts.Layout), dispatch is ab.solvers.dispatch)
"""
    assert python("-c", program).split() == ["True"] * 3
