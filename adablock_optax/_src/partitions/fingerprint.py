"""The number in the state that says which partition V was built with.

It has 24 bits, so that it survives a cast to float32, and 0 matches anything, so that a zeroed state is fresh.

| Bits | Field | Same when |
|---|---|---|
| 14 to 23 | A hash of every leaf's blocks | the same model has the same blocks, however they were asked for |
| 4 to 13 | A hash of the rules and choosers asked for | layers were added or removed under the same partition |
| 0 to 3 | The number of leaves modulo 14, plus 1 | |

With `nu_bits` under 32, both hashes also cover that, since restoring a checkpoint can cast codes to another width.
The second also covers whether any leaf is complex. Version 0.1.0 did not know such leaves by their names, so the same
chooser may have given them other blocks, and only the first hash can vouch for its states.

Either hash is enough, with one exception. A pytree of several different rules could have had them swapped among its
leaves, and `axes` could have been amended. For those, the second hash counts only if the number of leaves has changed.
"""

import dataclasses
import re
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from adablock_optax._src.axes.roles import Axes
from adablock_optax._src.basics.trees import parameter_of
from adablock_optax._src.partitions.choosers import ByPath, FanIn, PaperPartition, TracedFanIn
from adablock_optax._src.partitions.resolve import Leaf, Partition
from adablock_optax._src.storage.encoding import UNCODED

_HASH = 2**10 - 1
_ANY_AXES = "<axes>"
"""Stands for every `Axes`, which changes whenever a layer is added."""
_SAVED_NAMES: dict[type, str] = {
    FanIn: "FanIn",
    TracedFanIn: "TracedFanIn",
    PaperPartition: "PaperPartition",
    ByPath: "ByPath",
}
"""What saved states call our private classes, however those are renamed. A public class goes by its own name."""


def _crc(parts: Sequence[str]) -> int:
    return zlib.crc32(";".join(parts).encode())


def _spelled(value: object, unknown: str) -> str:
    """A rule or a chooser as text that is the same in every process. `unknown` stands for what cannot be."""
    if dataclasses.is_dataclass(value):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
        return _SAVED_NAMES.get(type(value), type(value).__name__) + _spelled(fields, unknown)
    if isinstance(value, tuple):
        return f"({','.join(_spelled(item, unknown) for item in value)})"
    if isinstance(value, Axes):
        return _ANY_AXES
    if isinstance(value, re.Pattern):
        return value.pattern
    return str(value) if value is None or isinstance(value, int | float | str) else unknown


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The fields for one model and partition.

    Attributes:
        swappable: Whether the partition is a pytree of several different rules or choosers, or holds `axes`.
        version_1: The whole 32-bit fingerprint that format version 1 gave them.
    """

    blocks: int
    request: int
    leaves: int
    swappable: bool
    version_1: int

    @classmethod
    def of(cls, partition: Partition, leaves: Sequence[Leaf], bits: int = UNCODED) -> "Fingerprint":
        """From the `partition` argument, the leaves that it resolved to, and `nu_bits`."""
        width = [] if bits == UNCODED else [f"{bits} bits"]
        version_1 = _crc(["version 1", *(leaf.layout.signature for leaf in leaves), *width])
        choices = sorted({_spelled(choice, str(version_1)) for choice in jax.tree.leaves(partition)})
        swappable = len(choices) > 1 or any(_ANY_AXES in choice for choice in choices)
        is_complex = any(parameter_of(leaf.path) != leaf.path for leaf in leaves)
        request = _crc([*choices, *["complex"] * is_complex, *width])
        return cls(version_1 & _HASH, request & _HASH, len(leaves) % 14 + 1, swappable, version_1)

    @property
    def value(self) -> np.uint32:
        """What the state holds."""
        return np.uint32(self.blocks << 14 | self.request << 4 | self.leaves)

    def accepts(self, stored: jax.typing.ArrayLike) -> jax.Array:
        """Whether a state with this stored value can be read. It may have been averaged, or rounded to bfloat16."""
        rounded = jnp.asarray(stored).astype(jnp.float32)
        found = jnp.round(rounded).astype(jnp.uint32)
        same_blocks, same_request = found >> 14 == self.blocks, (found >> 4) & _HASH == self.request
        if self.swappable:
            same_request &= found & 15 != self.leaves
        current = (found < 2**24) & (same_blocks | same_request)
        accepted = (found == 0) | current
        for whole in np.array([self.value, self.version_1], np.float32):
            accepted |= (rounded == whole) | (rounded == np.float32(whole.astype(jnp.bfloat16)))
        return accepted
