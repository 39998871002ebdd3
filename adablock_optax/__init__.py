"""AdaBlock for Optax: Adam with a block-diagonal second moment."""

from adablock_optax.aliases.adablock import adablock, adablock_clip, adablockw, scale_by_adablock
from adablock_optax.aliases.orthogonal import adablock_muon
from adablock_optax.aliases.other_moments import (
    block_adabelief,
    block_adafom,
    block_adagrad,
    block_amsgrad,
    block_rmsprop,
)
from adablock_optax.aliases.randomized import radablock, radablock_clip, radablockw
from adablock_optax.axes.muon import muon_dimension_numbers
from adablock_optax.axes.roles import Axes, Elementwise, Lookup, Matrix, Unclear
from adablock_optax.axes.trace import trace_axes
from adablock_optax.inspection import diagnostics
from adablock_optax.partitions.choosers import Chooser, by_path, fan_in, paper_partition
from adablock_optax.partitions.describe import Description, describe
from adablock_optax.partitions.rules import Blocks, Diagonal, Full, Groups, Rule
from adablock_optax.sketch.ada_fd import AdaFDState, ada_fd, ada_fd_dual_averaging, scale_by_ada_fd
from adablock_optax.solvers.dispatch import solver_in_use
from adablock_optax.solvers.interface import Solver
from adablock_optax.solvers.problem import Operands, Scalars
from adablock_optax.stages.clip import ClipSpectrumState, clip_spectrum
from adablock_optax.stages.mask import RandomLayerMaskState, random_layer_mask
from adablock_optax.stages.moment_states import BlockMomentsState, CodedMomentsState
from adablock_optax.stages.moments import block_moments
from adablock_optax.stages.orthogonalize import orthogonalize
from adablock_optax.stages.precondition import PreconditionState, precondition
from adablock_optax.stages.slow_momentum import SlowMomentumState, add_slow_momentum
from adablock_optax.switching import from_adam, migrate, to_adam

__version__ = "0.1.0"

__all__ = [
    "AdaFDState",
    "Axes",
    "BlockMomentsState",
    "Blocks",
    "Chooser",
    "ClipSpectrumState",
    "CodedMomentsState",
    "Description",
    "Diagonal",
    "Elementwise",
    "Full",
    "Groups",
    "Lookup",
    "Matrix",
    "Operands",
    "PreconditionState",
    "RandomLayerMaskState",
    "Rule",
    "Scalars",
    "SlowMomentumState",
    "Solver",
    "Unclear",
    "ada_fd",
    "ada_fd_dual_averaging",
    "adablock",
    "adablock_clip",
    "adablock_muon",
    "adablockw",
    "add_slow_momentum",
    "block_adabelief",
    "block_adafom",
    "block_adagrad",
    "block_amsgrad",
    "block_moments",
    "block_rmsprop",
    "by_path",
    "clip_spectrum",
    "describe",
    "diagnostics",
    "fan_in",
    "from_adam",
    "migrate",
    "muon_dimension_numbers",
    "orthogonalize",
    "paper_partition",
    "precondition",
    "radablock",
    "radablock_clip",
    "radablockw",
    "random_layer_mask",
    "scale_by_ada_fd",
    "scale_by_adablock",
    "solver_in_use",
    "to_adam",
    "trace_axes",
]
