"""AdaBlock for Optax: Adam with a block-diagonal second moment."""

from adablock_optax._src import pickles as _pickles
from adablock_optax._src.aliases.adablock import adablock, adablock_clip, adablockw, scale_by_adablock
from adablock_optax._src.aliases.orthogonal import adablock_muon
from adablock_optax._src.aliases.other_moments import (
    block_adabelief,
    block_adafom,
    block_adagrad,
    block_amsgrad,
    block_rmsprop,
)
from adablock_optax._src.aliases.randomized import radablock, radablock_clip, radablockw
from adablock_optax._src.aliases.rotated import rotated_adablock, rotated_adam
from adablock_optax._src.aliases.sketched import ada_fd, ada_fd_dual_averaging, scale_by_ada_fd
from adablock_optax._src.axes.muon import muon_dimension_numbers
from adablock_optax._src.axes.roles import Axes, Elementwise, Lookup, Matrix, Unclear
from adablock_optax._src.axes.trace import trace_axes
from adablock_optax._src.inspection.describe import Description, describe
from adablock_optax._src.inspection.diagnostics import diagnostics
from adablock_optax._src.partitions.choosers import Chooser, by_path, fan_in, paper_partition
from adablock_optax._src.partitions.rules import Blocks, Diagonal, Full, Groups, Rule
from adablock_optax._src.rotation.rotate import rotate
from adablock_optax._src.rotation.state import RotationState
from adablock_optax._src.sketch.ada_fd import AdaFDState
from adablock_optax._src.solvers.dispatch import solver_in_use
from adablock_optax._src.solvers.interface import Solver
from adablock_optax._src.solvers.problem import Operands, Scalars
from adablock_optax._src.stages.clip import ClipSpectrumState, clip_spectrum
from adablock_optax._src.stages.mask import RandomLayerMaskState, random_layer_mask
from adablock_optax._src.stages.moment_states import BlockMomentsState, CodedMomentsState
from adablock_optax._src.stages.moments import block_moments
from adablock_optax._src.stages.orthogonalize import orthogonalize
from adablock_optax._src.stages.pending import Pending, check_pending
from adablock_optax._src.stages.precondition import PreconditionState, precondition
from adablock_optax._src.stages.slow_momentum import SlowMomentumState, add_slow_momentum
from adablock_optax._src.switching.adam import from_adam, to_adam
from adablock_optax._src.switching.migration import migrate

__version__ = "0.1.0"

_pickles.register()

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
    "Pending",
    "PreconditionState",
    "RandomLayerMaskState",
    "RotationState",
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
    "check_pending",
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
    "rotate",
    "rotated_adablock",
    "rotated_adam",
    "scale_by_ada_fd",
    "scale_by_adablock",
    "solver_in_use",
    "to_adam",
    "trace_axes",
]
