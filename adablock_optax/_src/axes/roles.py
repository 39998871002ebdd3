"""The roles that a leaf can have in a model, and the table of a whole model's."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence

from adablock_optax._src.basics import checks
from adablock_optax._src.basics.messages import shown
from adablock_optax._src.basics.trees import Path, PyTree, name_of, parameter_of

AxisList = int | Sequence[int]
"""One axis of a leaf, or several."""


def _axis_tuple(name: str, axes: AxisList) -> tuple[int, ...]:
    return tuple(checks.static_int(name, axis) for axis in (axes if isinstance(axes, tuple | list) else [axes]))


class _Role:
    """What the roles share."""

    stack: tuple[int, ...] = ()

    def named_axes(self) -> tuple[int, ...]:
        """Every axis that the role speaks of."""
        return self.stack

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Whether a leaf of this shape has the axes that the role speaks of."""
        named, rank = self.named_axes(), len(shape)
        return all(-rank <= axis < rank for axis in named) and len({axis % rank for axis in named}) == len(named)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value or name in ("inputs", "outputs"))
        return f"{type(self).__name__}({', '.join(given)})"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Matrix(_Role):
    """A leaf that maps inputs to outputs: a dense layer's or a convolution's kernel, or a stack of them.

    Args:
        inputs: The axes that are summed over. Blocks run along the last, and spread to the one before it where that
            is too short. So a convolution's window comes before its input channels.
        outputs: The axes that become the result's. There are none in a vector that gives one number.
        stack: The axes of independent layers or experts. An axis that is named nowhere is independent too.
        head: Whether it is an output layer, which Muon passes over.
        groups: `(axis, count)`, if one of the inputs or outputs holds so many separate matrices end to end, as the
            output channels of a grouped or a depthwise convolution do.

    Examples:
        >>> ab.Matrix(inputs=0, outputs=2, stack=1)  # For a kernel shaped [inputs, layers, outputs].
        Matrix(inputs=(0,), outputs=(2,), stack=(1,))
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    stack: tuple[int, ...]
    head: bool
    groups: tuple[int, ...] = ()

    def __init__(
        self, inputs: AxisList, outputs: AxisList, stack: AxisList = (), head: bool = False, groups: Sequence[int] = ()
    ) -> None:
        if not isinstance(head, bool):
            raise TypeError(f"`head` must be True or False, got {shown(head)}.")
        for name, axes in (("inputs", inputs), ("outputs", outputs), ("stack", stack)):
            object.__setattr__(self, name, _axis_tuple(name, axes))
        object.__setattr__(self, "head", head)
        if not self.inputs:
            raise ValueError("`inputs` must name at least one axis. A leaf with none is Elementwise().")
        if len(set(self.named_axes())) < len(self.named_axes()):
            raise ValueError(f"`inputs`, `outputs` and `stack` must name different axes, got {self}.")
        if groups := _axis_tuple("groups", groups):  # Without any, the saved text has no such field.
            object.__setattr__(self, "groups", groups)
            if len(groups) != 2 or groups[0] not in self.inputs + self.outputs or groups[1] < 1:
                raise ValueError(f"`groups` must be one of the inputs or outputs, and a count, got {self}.")

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Whether a leaf of this shape has the axes that the role speaks of, and divides into its groups."""
        return super().suits(shape) and not (self.groups and shape[self.groups[0]] % self.groups[1])

    def group_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one of a leaf's groups. Without groups, that is the leaf's."""
        lengths = list(shape)
        if self.groups:
            lengths[self.groups[0]] //= self.groups[1]
        return tuple(lengths)

    def named_axes(self) -> tuple[int, ...]:
        """Every axis that the role speaks of."""
        return self.inputs + self.outputs + self.stack


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _Stackable(_Role):
    stack: tuple[int, ...]

    def __init__(self, stack: AxisList = ()) -> None:
        object.__setattr__(self, "stack", _axis_tuple("stack", stack))


class Lookup(_Stackable):
    """A table whose rows are picked by index, even if it also serves as the output layer. It is diagonal.

    Args:
        stack: The axes of independent layers.
    """


class Elementwise(_Stackable):
    """A leaf that is never summed against the data, such as a bias or a norm's scale. It is diagonal.

    Args:
        stack: The axes of independent layers.
    """


@dataclasses.dataclass(frozen=True, repr=False)
class Unclear(_Role):
    """A leaf whose role `trace_axes` could not tell. It is diagonal, until you give it another role.

    Args:
        reason: Why, in words that follow the leaf's name.
    """

    reason: str


Role = Matrix | Lookup | Elementwise | Unclear
_ROLES = {role.__name__: role for role in (Matrix, Lookup, Elementwise, Unclear)}


class Axes(Mapping[str, Role]):
    """Each leaf's role, by path. It is a frozen, hashable mapping, and prints as the code that would make it.

    `trace_axes` returns one. Write one by hand, or amend one with `|`. Vectors and scalars may be left out, and
    then are `Elementwise()`.

    Args:
        roles: From paths such as `layers/0/kernel` to `Matrix`, `Lookup`, `Elementwise` or `Unclear`.

    Examples:
        >>> axes = ab.Axes({"wte": ab.Lookup(), "proj": ab.Matrix(0, 1)}) | {"proj": ab.Matrix(1, 0, head=True)}
        >>> axes
        Axes({
            'proj': Matrix(inputs=(1,), outputs=(0,), head=True),
            'wte': Lookup(),
        })
        >>> ab.Axes.from_json(axes.to_json()) == axes
        True
    """

    def __init__(self, roles: Mapping[str, Role]) -> None:
        if not isinstance(roles, Mapping):
            raise TypeError(f"`axes` must come from trace_axes, or map paths to roles, got {shown(roles)}.")
        for name, role in roles.items():
            if not isinstance(name, str) or not isinstance(role, Role):
                raise TypeError(
                    f"`axes` must map paths such as 'layers/0/kernel' to Matrix, Lookup, Elementwise or Unclear, "
                    f"but maps {name!r} to {shown(role)}."
                )
        self._roles = dict(sorted(roles.items()))

    def __getitem__(self, name: str) -> Role:
        return self._roles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._roles)

    def __len__(self) -> int:
        return len(self._roles)

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __or__(self, amendments: Mapping[str, Role]) -> "Axes":
        return Axes({**self, **Axes(amendments)})

    def __repr__(self) -> str:
        return "\n".join(["Axes({", *(f"    {name!r}: {role}," for name, role in self.items()), "})"])

    def role_of(self, path: Path, shape: tuple[int, ...]) -> Role:
        """The role of the leaf at this path. Raises `ValueError` if it has none that suits its shape."""
        name = name_of(path if name_of(path) in self else parameter_of(path))
        if name not in self:
            if len(shape) < 2:
                return Elementwise()
            raise ValueError(
                f"`axes` has no role for leaf '{name}'. Its paths look like '{next(iter(self), '')}'. Trace the same "
                "tree that the optimizer gets, or add the leaf with `axes | {path: role}`."
            )
        if not self[name].suits(shape):
            raise ValueError(f"`axes` gives {self[name]} to leaf '{name}', which does not suit its shape {shape}.")
        return self[name]

    def to_json(self) -> str:
        """The text to save beside a checkpoint, with one line for each leaf."""
        entries = {name: {"role": type(role).__name__, **vars(role)} for name, role in self.items()}
        lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Axes":
        """Reads what `to_json` wrote."""
        try:
            entries = json.loads(text)
        except ValueError as error:
            raise ValueError(f"`text` is not JSON: {error}.") from None
        if not isinstance(entries, dict):
            raise ValueError(f"`text` must hold a JSON object of paths, got a {type(entries).__name__}.")
        return cls({name: _read_role(name, entry) for name, entry in entries.items()})


def _read_role(name: str, entry: PyTree) -> Role:
    try:
        fields = dict(entry)
        return _ROLES[fields.pop("role")](**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"`text` has a bad role for '{name}', {entry!r}: {error}") from None
