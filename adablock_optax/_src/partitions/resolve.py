"""From the `partition` argument and a tree to each leaf's layout."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import optax

from adablock_optax._src.axes import warning
from adablock_optax._src.axes.roles import Axes, Role
from adablock_optax._src.basics import checks, messages
from adablock_optax._src.basics.trees import Path, PyTree, leaves_by_path, name_of, parameter_of, path_of, shape_of
from adablock_optax._src.partitions.choosers import (
    DEFAULT_BLOCK_SIZE,
    ByPath,
    Chooser,
    Remark,
    TracedFanIn,
    fan_in,
    matches,
    remark_on,
    rule_for,
)
from adablock_optax._src.partitions.layouts import Layout
from adablock_optax._src.partitions.rules import Diagonal, Rule

Partition: TypeAlias = Rule | Chooser | PyTree | None
"""A rule, a chooser, or a pytree prefix of the parameters that has those as leaves."""

MAX_BLOCK_SIZE = 8192
"""Every step decomposes each block. At this size one takes gigabytes of workspace, and a CPU a minute or so."""
LARGE_BLOCK, MOST_BYTES = 256, 2**32
"""With larger blocks than this, one leaf's V may take no more bytes than this in float32. Smaller ones have no limit,
since a large model's V is spread over many devices."""


class Leaf(NamedTuple):
    """One leaf of the parameters, with its blocks."""

    path: Path
    rule: Rule
    layout: Layout


def partition_from(block_size: int | None, partition: Partition) -> Partition:
    """The partition that an optimizer's two arguments ask for."""
    if block_size is None:
        return fan_in() if partition is None else partition
    if partition is not None:
        raise ValueError("Give `block_size` or `partition`, not both: block_size=n means partition=fan_in(n).")
    return fan_in(checks.static_int("block_size", block_size, 1))


def partition_and_axes(
    block_size: int | None, partition: Partition, axes: Mapping[str, Role] | None
) -> tuple[Partition, Axes | None]:
    """The same where there is also an `axes` argument. Axes are given once: either there, or to `fan_in`."""
    resolved = partition_from(block_size, partition)
    if axes is None:
        return resolved, resolved.axes if isinstance(resolved, TracedFanIn) else None
    return fan_in(block_size or DEFAULT_BLOCK_SIZE, axes=axes) if partition is None else partition, Axes(axes)


def _choices(partition: Partition) -> dict[Path, Rule | Chooser]:
    """The partition's leaves by path, so that dicts can describe any kind of tree."""
    choices = leaves_by_path(partition)
    for path, choice in choices.items():
        if not isinstance(choice, Rule | Chooser):
            where = f" at '{name_of(path)}'" if path else ""
            raise TypeError(
                f"`partition`{where} must be a rule such as Blocks(16, axis=0) or a chooser such as fan_in(16), "
                f"got {messages.shown(choice)}."
            )
    return choices


class _Choice(NamedTuple):
    """The rule or the chooser that has the say over a leaf, with the prefix and the patterns that led to it."""

    given: Rule | Chooser
    prefix: Path
    patterns: list[re.Pattern[str]]

    def is_only_for(self, path: Path, all_paths: Iterable[Path]) -> bool:
        """Whether it was given for this parameter alone: at its own path, or under a pattern that no other matches."""
        if not self.patterns:
            return len(self.prefix) >= len(parameter_of(path))
        others = (other for other in all_paths if parameter_of(other) != parameter_of(path))
        return not any(all(matches(pattern, other) for pattern in self.patterns) for other in others)


def _choice_at(choices: dict[Path, Rule | Chooser], path: Path) -> _Choice:
    prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in choices), None)
    if prefix is None:
        known = ", ".join(map(name_of, choices)) or "nothing"
        raise ValueError(f"`partition` has no rule for leaf '{name_of(path)}'. It covers: {known}.")
    given, patterns = choices[prefix], []
    while isinstance(given, ByPath):
        pattern, given = given.entry_at(path)
        if pattern is not None:
            patterns.append(pattern)
    return _Choice(given, prefix, patterns)


def _suits(rule: Rule, shape: tuple[int, ...]) -> bool:
    try:
        rule.layout(shape)
    except ValueError:
        return False
    return True


def _resolve_leaf(choice: _Choice, path: Path, shape: tuple[int, ...], shapes: Mapping[Path, tuple[int, ...]]) -> Leaf:
    """A rule for many leaves passes over those that it does not suit. One that suits no array at all is a mistake."""
    rule = rule_for(choice.given, path, shape)
    try:
        return Leaf(path, rule, rule.layout(shape))
    except ValueError as error:
        is_for_many = isinstance(choice.given, Rule) and not choice.is_only_for(path, shapes)
        if is_for_many and (not shape or any(_suits(rule, other) for other in shapes.values())):
            return Leaf(path, Diagonal(), Layout(shape))
        raise ValueError(f"{rule} does not suit leaf '{name_of(path)}' of shape {shape}: {error}.") from None


def resolve(partition: Partition, tree: PyTree, *, extra_axes: int = 0) -> list[Leaf]:
    """Each leaf's blocks, in flattening order. The arrays' last `extra_axes` axes are not the parameter's."""
    choices = _choices(partition)
    leaves = [(path_of(keys), shape_of(leaf)[: -extra_axes or None]) for keys, leaf in jax.tree.leaves_with_path(tree)]
    shapes = dict(leaves)
    return [_resolve_leaf(_choice_at(choices, path), path, shape, shapes) for path, shape in leaves]


def check_size(leaf: Leaf) -> None:
    """Refuses blocks so large that they would only end in an error about memory."""
    path, rule, layout = leaf
    size_in_bytes = 4 * math.prod(layout.shape) * layout.slots
    if layout.size > MAX_BLOCK_SIZE or (layout.size > LARGE_BLOCK and size_in_bytes > MOST_BYTES):
        raise ValueError(
            f"{rule} gives leaf '{name_of(path)}' of shape {layout.shape} blocks of {layout.size:,} weights, and a "
            f"second moment of {size_in_bytes:,} bytes ({size_in_bytes / 1e9:.1f} GB). The limit is blocks of "
            f"{MAX_BLOCK_SIZE:,}, and {MOST_BYTES / 1e9:.1f} GB a leaf with blocks of over {LARGE_BLOCK}. Choose "
            "smaller blocks, such as block_size=32. For correlations across a whole leaf, use ab.ada_fd."
        )


def resolve_and_review(partition: Partition, params: PyTree) -> list[Leaf]:
    """`resolve`, which also objects to parts of the partition that do nothing."""
    leaves = resolve(partition, params)
    if not leaves:
        return leaves
    nodes = jax.tree.leaves_with_path(params, is_leaf=lambda x: x is None or isinstance(x, optax.MaskedNode))
    paths = [path_of(keys) for keys, _ in nodes]
    choices = _choices(partition)
    for prefix, choice in choices.items():
        if not any(path[: len(prefix)] == prefix[: len(path)] for path in paths):
            raise ValueError(f"`partition` has a rule for '{name_of(prefix)}', which is not in the parameters.")
        for pattern in choice.unused_patterns(paths) if isinstance(choice, Chooser) else ():
            example = name_of(leaves[0].path)
            messages.warn(f"Pattern {pattern!r} matches no leaf. Paths look like '{example}'.")
    if isinstance(partition, Chooser) and all(leaf.layout.size == 1 for leaf in leaves):
        messages.warn(
            f"{partition} leaves every leaf diagonal, as in Adam. For blocks within vectors, give a rule such as "
            "partition=ab.Blocks(16, axis=-1). For one block over a few parameters, wrap an optimizer with "
            "partition=ab.Full() in optax.flatten. If you want no blocks, give ab.Diagonal()."
        )
    return leaves


def remarks(partition: Partition, leaves: list[Leaf]) -> dict[Path, Remark]:
    """What there is to say of the leaves' rules."""
    choices = _choices(partition)
    found = {path: remark_on(_choice_at(choices, path).given, path, own.shape) for path, _, own in leaves}
    return {path: remark for path, remark in found.items() if remark}


def doubtful_guesses(partition: Partition, leaves: list[Leaf]) -> str | None:
    """The warning of `block_moments`, for blocks whose axis was guessed on weak grounds."""
    doubts = {path: remark.text for path, remark in remarks(partition, leaves).items() if remark.is_guess}
    return warning.about(doubts, "give block_moments partition=ab.fan_in(axes=ab.trace_axes(loss, params, batch))")
