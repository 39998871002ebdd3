"""Choosers: a rule for each leaf, from its path and shape."""

import abc
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from adablock_optax._src.axes import doubts, guesses
from adablock_optax._src.axes.doubts import PROJECTIONS, last_names
from adablock_optax._src.axes.roles import Axes, Matrix, Role, Unclear
from adablock_optax._src.basics import checks
from adablock_optax._src.basics.messages import shown
from adablock_optax._src.basics.trees import Path, names_of
from adablock_optax._src.partitions.rules import Blocks, Diagonal, Rule

DEFAULT_BLOCK_SIZE = 16


class Chooser(abc.ABC):
    """Picks each leaf's rule. To write your own, subclass it as a frozen dataclass and give it `choose`."""

    @abc.abstractmethod
    def choose(self, path: Path, shape: tuple[int, ...]) -> Rule:
        """The rule for one leaf.

        It is called for every leaf in `init` and in `update`, and must give the same answer each time.

        Args:
            path: The keys from the root of the parameters to the leaf, as strings: `("layers", "0", "kernel")`.
            shape: The leaf's shape.
        """

    def unused_patterns(self, paths: Sequence[Path]) -> Iterator[str]:
        """The chooser's patterns that match none of the paths. `init` warns of them."""
        return iter(())


class Remark(NamedTuple):
    """Words that follow a leaf's name, and whether they doubt a guess."""

    text: str
    is_guess: bool


def rule_for(choice: Rule | Chooser, path: Path, shape: tuple[int, ...]) -> Rule:
    """The rule itself, or the one that the chooser picks."""
    return choice.choose(path, shape) if isinstance(choice, Chooser) else choice


@dataclasses.dataclass(frozen=True)
class _Sized(Chooser):
    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checks.static_int("size", self.size, 1))


class FanIn(_Sized):
    """See `fan_in`."""

    def choose(self, path: Path, shape: tuple[int, ...]) -> Rule:
        """Blocks along the leaf's input axis."""
        axis = guesses.input_axis(path, shape)
        return Diagonal() if axis is None else Blocks(self.size, axis)


@dataclasses.dataclass(frozen=True)
class TracedFanIn(_Sized):
    """See `fan_in`."""

    axes: Axes = dataclasses.field(repr=False)

    def choose(self, path: Path, shape: tuple[int, ...]) -> Rule:
        """Blocks along the last input axis, and as many before it as it takes to fill one."""
        role = self.axes.role_of(path, shape)
        if not isinstance(role, Matrix):
            return Diagonal()
        inputs, size, group = role.inputs, self.size, role.group_shape(shape)
        while len(inputs) > 1 and math.prod(shape[axis] for axis in inputs[1:]) >= size:
            inputs = inputs[1:]
        if role.groups and role.groups[0] in inputs:  # No block may reach from one group into the next.
            run = math.prod(group[axis] for axis in inputs[inputs.index(role.groups[0]) :])
            size = max(divisor for divisor in range(1, size + 1) if run % divisor == 0)
        return Blocks(size, inputs if len(inputs) > 1 else inputs[0])

    def unused_patterns(self, paths: Sequence[Path]) -> Iterator[str]:
        """The first path in the axes that is not a leaf's, such as a misspelt amendment."""
        return iter(sorted(set(self.axes).difference(*map(names_of, paths)))[:1])


class PaperPartition(_Sized):
    """See `paper_partition`."""

    def choose(self, path: Path, shape: tuple[int, ...]) -> Rule:
        """Blocks along the outputs, or over one filter."""
        module, leaf = last_names(path)
        if len(shape) < 2 or leaf in ("bias", "scale"):
            return Diagonal()
        if len(shape) < 4 or module in (*PROJECTIONS, "out"):
            return Blocks(self.size, -2 if leaf == "weight" else -1)
        window = (-2, -1) if leaf == "weight" else (-4, -3)
        return Diagonal() if all(shape[axis] == 1 for axis in window) else Blocks(None, window)


def matches(pattern: re.Pattern[str], path: Path) -> bool:
    """Whether the pattern is found in one of the leaf's names."""
    return any(map(pattern.search, names_of(path)))


@dataclasses.dataclass(frozen=True)
class ByPath(Chooser):
    """See `by_path`."""

    patterns: tuple[tuple[re.Pattern[str], Rule | Chooser], ...]
    default: Rule | Chooser

    def choose(self, path: Path, shape: tuple[int, ...]) -> Rule:
        """The choice of the first pattern found in the path."""
        return rule_for(self.entry_at(path)[1], path, shape)

    def entry_at(self, path: Path) -> tuple[re.Pattern[str] | None, Rule | Chooser]:
        """The pattern that has the say over this path, or None for the default, and its rule or chooser."""
        return next((entry for entry in self.patterns if matches(entry[0], path)), (None, self.default))

    def unused_patterns(self, paths: Sequence[Path]) -> Iterator[str]:
        """Its own unused patterns, then those of the choosers inside it."""
        for pattern, _ in self.patterns:
            if not any(matches(pattern, path) for path in paths):
                yield pattern.pattern
        for choice in (*(choice for _, choice in self.patterns), self.default):
            if isinstance(choice, Chooser):
                yield from choice.unused_patterns(paths)


def remark_on(choice: Rule | Chooser, path: Path, shape: tuple[int, ...]) -> Remark | None:
    """What a user should know of a leaf's rule: that it is a doubtful guess, or that tracing found no role."""
    if isinstance(choice, TracedFanIn) and isinstance(role := choice.axes.role_of(path, shape), Unclear):
        return Remark(role.reason, is_guess=False)
    if isinstance(choice, FanIn) and choice.size > 1 and isinstance(choice.choose(path, shape), Blocks):
        return Remark(doubt, is_guess=True) if (doubt := doubts.about_axes(path, shape)) else None
    return None


def fan_in(size: int = DEFAULT_BLOCK_SIZE, *, axes: Mapping[str, Role] | None = None) -> Chooser:
    """The default partition: blocks of weights that feed one output unit.

    With `axes`, each `Matrix` gets blocks along its inputs, and every other leaf is diagonal. Without them it guesses
    from Flax's and Equinox's names, and the first match wins:

    | Leaf | Rule |
    |---|---|
    | rank under 2; named `bias`, `scale`, `embedding` or `embedding/weight` | `Diagonal()` |
    | named `weight`, as in Equinox | `Blocks(size, axis=1)` |
    | in a module `query`, `key` or `value`, shaped `[..., inputs, heads, features]` | `Blocks(size, axis=-3)` |
    | anything else | `Blocks(size, axis=-2)` |

    Layers stacked on a leading axis, as by `scan`, do not mix. A rank-3 `query` kernel whose first axis is shorter
    than its second is taken for such a stack. Where a guess is doubtful, `init` warns and `describe` says why.

    Args:
        size: The block size.
        axes: From `trace_axes`.

    Examples:
        >>> ab.fan_in(8).choose(("Dense_0", "kernel"), (784, 100))
        Blocks(size=8, axis=-2)
        >>> ab.fan_in(8, axes=ab.Axes({"w": ab.Matrix(inputs=1, outputs=0)})).choose(("w",), (100, 784))
        Blocks(size=8, axis=1)
    """
    return FanIn(size) if axes is None else TracedFanIn(size, Axes(axes))


def paper_partition(size: int) -> Chooser:
    """The grouping of the AdaBlock paper.

    A dense layer's blocks are `size` consecutive outputs of one input. A 2-D convolution's are its k × k filters,
    whatever `size` is. Vectors and 1 × 1 convolutions are diagonal.

    Args:
        size: The block size in dense layers.

    Examples:
        >>> ab.paper_partition(10).choose(("Conv_0", "kernel"), (5, 5, 20, 50))
        Blocks(size=None, axis=(-4, -3))
    """
    return PaperPartition(size)


def by_path(patterns: Mapping[str, Rule | Chooser], default: Rule | Chooser | None = None) -> Chooser:
    """Picks rules by regular expression.

    Args:
        patterns: Each is searched for in paths such as `layers/0/kernel`, and the first found wins.
        default: For leaves that no pattern matches. `fan_in()` if None.

    Examples:
        >>> chooser = ab.by_path({"^head/": ab.Diagonal(), "attention": ab.fan_in(32)})
        >>> chooser.choose(("head", "kernel"), (64, 10))
        Diagonal()
    """
    if not isinstance(patterns, Mapping):
        raise TypeError(f"`patterns` must map regular expressions to rules or choosers, got {shown(patterns)}.")
    default = fan_in() if default is None else default
    for name, choice in [("`default`", default), *((f"`patterns[{key!r}]`", c) for key, c in patterns.items())]:
        if not isinstance(choice, Rule | Chooser):
            raise TypeError(f"{name} must be a rule or a chooser, got {shown(choice)}.")
    try:
        return ByPath(tuple((re.compile(key), choice) for key, choice in patterns.items()), default)
    except re.error as error:
        raise ValueError(f"`patterns` has a bad regular expression, {error.pattern!r}: {error}.") from None
