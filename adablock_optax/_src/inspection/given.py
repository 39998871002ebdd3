"""What `describe`, `diagnostics` and `migrate` take an optimizer's partition to be.

A partition that the user gives is taken as it is. Otherwise it is the optimizer's default. That is `fan_in` for every
alias but `rotated_adam`, which has no blocks.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adablock_optax._src.axes.roles import Axes, Role
from adablock_optax._src.partitions.choosers import FanIn
from adablock_optax._src.partitions.resolve import Partition, partition_and_axes
from adablock_optax._src.partitions.rules import Diagonal
from adablock_optax._src.rotation.sides import SidesName
from adablock_optax._src.stages import moment_states
from adablock_optax._src.stages.moment_states import BlockMomentsState, MomentsState


class Given(NamedTuple):
    """What a tool was told of the blocks. `is_default` says that this included no partition and no block size."""

    partition: Partition
    axes: Axes | None
    is_default: bool

    @classmethod
    def of(cls, partition: Partition, block_size: int | None = None, axes: Mapping[str, Role] | None = None) -> "Given":
        """From the arguments as the user gave them."""
        return cls(*partition_and_axes(block_size, partition, axes), partition is None and block_size is None)

    @property
    def tells_the_axes(self) -> bool:
        """Whether they are given, or surely guessed. Beside another partition, the optimizer may have had any."""
        return self.axes is not None or isinstance(self.partition, FanIn)

    def partition_under(self, sides: SidesName | None) -> Partition:
        """The partition of the alias that rotates these sides."""
        return Diagonal() if self.is_default and sides == "both" else self.partition

    def read(self, state: MomentsState) -> moment_states.Reading:
        """The state under its partition. A V with one slot a weight can only be diagonal, whatever its fingerprint."""
        is_diagonal = isinstance(state, BlockMomentsState) and all(
            nu.shape[-1] == 1 for nu in jax.tree.leaves(state.nu)
        )
        if self.is_default and is_diagonal:
            return moment_states.read(state._replace(fingerprint=jnp.uint32(0)), Diagonal())
        return moment_states.read(state, self.partition)
