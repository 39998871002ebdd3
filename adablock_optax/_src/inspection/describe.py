"""A table of how a model splits into blocks, and of the state that costs."""

import dataclasses
import html
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from adablock_optax._src.axes.muon import DimensionNumbers, matrices_by_leaf, passed_over
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics import trees
from adablock_optax._src.inspection.given import Given
from adablock_optax._src.partitions.choosers import Remark
from adablock_optax._src.partitions.resolve import Leaf, Partition, remarks, resolve_and_review
from adablock_optax._src.partitions.rules import Rule
from adablock_optax._src.rotation import state as rotation_state
from adablock_optax._src.rotation.sides import NAMES, Request, SidesName
from adablock_optax._src.storage import encoding


class Row(NamedTuple):
    """One leaf of a `Description`."""

    path: str
    shape: tuple[int, ...]
    rule: Rule
    block_size: int
    blocks: int
    state_bytes: int
    adam_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """What `describe` returns. It prints as a table, in a terminal or a notebook.

    Attributes:
        rows: One for each leaf, with `path`, `shape`, `rule`, `block_size`, `blocks`, `state_bytes` and `adam_bytes`.
        notes: By path, why a leaf's rule is a doubtful guess, or why `trace_axes` found no role for it.
        orthogonalized: By path, the `MuonDimensionNumbers` of each leaf that is. None unless `muon` was given.
        groups: By path, the number of groups of each leaf that is orthogonalized in several.
        rotated: By path, the length of each rotated side, as in `{"outputs": 10}`. None unless `rotate` was given.
        tiles: Likewise, the number of tiles that each of those is cut into.
    """

    rows: tuple[Row, ...]
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    orthogonalized: Mapping[str, MuonDimensionNumbers] | None = dataclasses.field(default=None, hash=False)
    groups: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    rotated: Mapping[str, Mapping[str, int]] | None = dataclasses.field(default=None, hash=False)
    tiles: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def state_bytes(self) -> int:
        """The size of AdaBlock's two moments, and of any rotation's matrices."""
        return sum(row.state_bytes for row in self.rows)

    @property
    def adam_bytes(self) -> int:
        """The size of `optax.adam`'s, which have the parameters' dtype."""
        return sum(row.adam_bytes for row in self.rows)

    def _cells(self) -> list[list[str]]:
        body = [[*map(str, row[:4]), f"{row.blocks:,}", f"{row.state_bytes:,}"] for row in self.rows]
        cells = [["leaf", "shape", "rule", "size", "blocks", "state bytes"], *body]

        def add_column(title: str, by_path: Mapping[str, str]) -> None:
            for line, cell in zip(cells, [title, *(by_path.get(row.path, "") for row in self.rows)], strict=True):
                line.append(cell)

        if self.orthogonalized is not None:
            sides = {path: map(jax.tree.leaves, numbers) for path, numbers in self.orthogonalized.items()}
            texts = {path: " to ".join(map(str, both)) for path, both in sides.items()}
            grouped = {path: f"{texts[path]}, in {count} groups" for path, count in self.groups.items()}
            add_column("orthogonalized", texts | grouped)
        if self.rotated is not None:
            add_column("rotated", {path: _sides_text(own, self.tiles[path]) for path, own in self.rotated.items()})
        if self.notes:
            add_column("note", self.notes)
        return cells

    def _total(self) -> str:
        ratio = self.state_bytes / self.adam_bytes if self.adam_bytes else 1
        return f"State: {self.state_bytes:,} bytes, {ratio:.1f} times Adam's {self.adam_bytes:,}."

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        formats = [f"{side}{width}" for side, width in zip("<<<>>><<<", widths, strict=False)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in cells]
        return "\n".join([*lines, self._total()])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._cells())
            for tag in ["td" if index else "th"]
        )
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table><p>{html.escape(self._total())}</p>"


def _sides_text(lengths: Mapping[str, int], tiles: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {side}" + f" in {tiles[side]} tiles" * (tiles[side] > 1) for side, n in lengths.items())


def _real_leaves(params: trees.PyTree) -> trees.PyTree:
    """The tree that the optimizer sees: a complex leaf is two, as under `optax.contrib.split_real_and_imaginary`."""
    only_split = optax.contrib.split_real_and_imaginary(optax.GradientTransformation(lambda parts: parts, None))

    def split(path: trees.Path, leaf: object) -> trees.PyTree:
        dtype = trees.dtype_of(leaf)
        if dtype is None:
            name = trees.name_of(path)
            raise TypeError(
                f"`params` must hold arrays, but has a {type(leaf).__name__} at '{name}'. Pass the tree that the "
                "optimizer gets, such as eqx.filter(model, eqx.is_inexact_array)."
            )
        is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        return jax.eval_shape(only_split.init, leaf).inner_state if is_complex else leaf

    return trees.map_by_path(split, params)


def describe(
    params: trees.PyTree,
    partition: Partition = None,
    *,
    block_size: int | None = None,
    axes: Mapping[str, Role] | None = None,
    muon: bool | DimensionNumbers = False,
    nu_bits: int | None = None,
    rotate: SidesName | None = None,
    max_size: int | None = None,
) -> Description:
    """Shows each leaf's rule, blocks and state size, with the total against Adam's.

    A note marks each rule that is a doubtful guess, and each leaf that `trace_axes` could not follow.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`. A complex leaf has a row for each part.
        partition: As given to the optimizer.
        block_size: As given to the optimizer.
        axes: As given to the optimizer.
        muon: True adds a column with the input and output axes of each leaf that `adablock_muon` orthogonalizes. If
            that has `muon_weight_dimension_numbers`, pass them here instead.
        nu_bits: As given to the optimizer.
        rotate: The `sides` of a rotation, which adds a column and counts its bytes. `"outputs"` describes
            `rotated_adablock`. `"both"` describes `rotated_adam`, which has no blocks, unless you ask for some.
        max_size: As given to the rotation.

    Examples:
        >>> ab.describe({"kernel": jnp.zeros((100, 10)), "bias": jnp.zeros(10)}, ab.fan_in(16))
        leaf    shape      rule                      size  blocks  state bytes
        bias    (10,)      Diagonal()                   1      10           80
        kernel  (100, 10)  Blocks(size=16, axis=-2)    16      70       40,000
        State: 40,080 bytes, 5.0 times Adam's 8,080.
        >>> ab.describe({"wide": jnp.zeros((100, 50)), "thin": jnp.zeros((384, 8))}, rotate="both")
        leaf  shape      rule        size  blocks  state bytes  rotated
        thin  (384, 8)   Diagonal()     1   3,072       39,936  8 outputs
        wide  (100, 50)  Diagonal()     1   5,000      140,000  100 inputs, 50 outputs
        State: 179,936 bytes, 2.8 times Adam's 64,576.
    """
    params, given, bits = _real_leaves(params), Given.of(partition, block_size, axes), encoding.checked_bits(nu_bits)
    request = None if rotate is None else Request.checked(rotate, max_size, given.axes, name="rotate")
    partition = given.partition_under(rotate)
    leaves = resolve_and_review(partition, params)
    rows = tuple(_row(*pair, bits, request) for pair in zip(leaves, jax.tree.leaves(params), strict=True))
    description, doubts = Description(rows), dict[trees.Path, str]()

    if request:
        frames = request.frames(params)
        doubts |= request.doubts(frames)
        sides = {trees.name_of(path): frame.sides for path, frame in frames.items()}
        lengths = {name: {NAMES[side.axis]: side.length for side in own} for name, own in sides.items()}
        tiles = {name: {NAMES[side.axis]: side.tiles for side in own} for name, own in sides.items()}
        description = dataclasses.replace(description, rotated=lengths, tiles=tiles)

    if muon is not False:
        arguments = None if muon is True else muon, given.axes, params
        doubts |= passed_over(*arguments)
        matrices = {row.path: own for row, own in zip(rows, matrices_by_leaf(*arguments), strict=True) if own}
        numbers = {name: MuonDimensionNumbers(own.inputs, own.outputs) for name, own in matrices.items()}
        groups = {name: own.groups[1] for name, own in matrices.items() if own.groups}
        description = dataclasses.replace(description, orthogonalized=numbers, groups=groups)

    found = {path: Remark(doubt, is_guess=True) for path, doubt in doubts.items()} | remarks(partition, leaves)
    notes = {trees.name_of(path): "guess: " * is_guess + text for path, (text, is_guess) in found.items()}
    return dataclasses.replace(description, notes=notes)


def _row(leaf: Leaf, array: object, bits: int, request: Request | None) -> Row:
    path, rule, layout = leaf
    dtype, weights = trees.float_dtype(path, array), math.prod(layout.shape)
    floats, codes = (layout.slots + 1, 0) if bits == encoding.UNCODED else (2, encoding.slots(layout.size))
    bytes_a_weight = floats * trees.state_dtype(dtype).itemsize + codes * bits // 8
    if request:
        frame = request.frame(path, layout.shape)
        bytes_a_weight += sum(rotation_state.bytes_a_weight(frame, axis, dtype) for axis in request.wanted)
    sizes = weights * bytes_a_weight, weights * 2 * dtype.itemsize
    return Row(trees.name_of(path), layout.shape, rule, layout.size, layout.count, *sizes)
