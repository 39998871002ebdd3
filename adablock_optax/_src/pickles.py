"""Keeps pickled states and axes opening, wherever their classes move within `_src`.

A pickle names each class by its module. So these classes claim the package itself as their module, and each module
that a release's pickles name instead gets a stand-in that holds them.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import jax

from adablock_optax._src.axes.roles import Axes, Elementwise, Lookup, Matrix, Unclear
from adablock_optax._src.basics.trees import Tree
from adablock_optax._src.rotation.state import RotationState, RotationStateV3
from adablock_optax._src.sketch.ada_fd import AdaFDState
from adablock_optax._src.stages.clip import ClipSpectrumState
from adablock_optax._src.stages.mask import RandomLayerMaskState
from adablock_optax._src.stages.moment_states import BlockMomentsState, CodedMomentsState
from adablock_optax._src.stages.precondition import PreconditionState
from adablock_optax._src.stages.slow_momentum import SlowMomentumState

PACKAGE = "adablock_optax"
RELEASED_MODULES: dict[str, tuple[type, ...]] = {
    # Format version 1.
    "sketch.ada_fd": (AdaFDState,),
    "stages.clip": (ClipSpectrumState,),
    "stages.mask": (RandomLayerMaskState,),
    "stages.moments": (BlockMomentsState,),
    "stages.precondition": (PreconditionState,),
    # Format version 2.
    "_src.axes.roles": (Axes, Elementwise, Lookup, Matrix, Unclear),
    "_src.sketch.ada_fd": (AdaFDState,),
    "_src.stages.clip": (ClipSpectrumState,),
    "_src.stages.mask": (RandomLayerMaskState,),
    "_src.stages.moment_states": (BlockMomentsState, CodedMomentsState),
    "_src.stages.precondition": (PreconditionState,),
    "_src.stages.slow_momentum": (SlowMomentumState,),
}
"""The classes that released pickles look for in each module. These names are part of the format, and never change."""


def _open_version_3() -> None:
    """Version 3 pickled a `RotationState` with five fields. Those now give a `RotationStateV3`, for `migrate`."""
    with_four_fields = RotationState.__new__

    @functools.wraps(with_four_fields)
    def new(cls: type[RotationState], *fields: Any, **named: Any) -> RotationState | RotationStateV3:
        if len(fields) == len(RotationStateV3._fields):
            return RotationStateV3(*fields)
        return with_four_fields(cls, *fields, **named)

    RotationState.__new__ = new  # type: ignore[assignment, method-assign]


def recognized(state: Tree) -> Tree:
    """The state with its named tuples built again. Protocols 0 and 1 unpickle those without calling `__new__`."""
    return jax.tree.map(lambda leaf: leaf, state)


def register() -> None:
    """Gives each class its public module, and makes it known under its released one, whether or not that exists."""
    _open_version_3()
    RotationState.__module__ = PACKAGE  # No pickle has named it by any other module.
    for released, classes in RELEASED_MODULES.items():
        name = PACKAGE
        for part in released.split("."):  # An import looks for each parent on its way.
            name += f".{part}"
            module = sys.modules.setdefault(name, ModuleType(name))
        for saved in classes:
            saved.__module__ = PACKAGE
            setattr(module, saved.__name__, saved)
