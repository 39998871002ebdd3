"""The keyword arguments that the aliases share, and the decorator that gives them to each."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypedDict, TypeVar, cast, get_args

import jax
import optax

from adablock_optax._src.aliases import descriptions
from adablock_optax._src.axes.roles import Role
from adablock_optax._src.basics.trees import PyTree
from adablock_optax._src.partitions.resolve import Partition
from adablock_optax._src.solvers.dispatch import SolverName

Alias = TypeVar("Alias", bound=Callable[..., optax.GradientTransformation])
Rate: TypeAlias = optax.ScalarOrSchedule
Mask: TypeAlias = PyTree | Callable[[optax.Params], PyTree] | None
"""A pytree prefix of booleans, or a function from the parameters to one."""


class BlockOptions(TypedDict, total=False):
    """Which weights form blocks, and what solves those."""

    axes: Mapping[str, Role] | None
    block_size: int | None
    partition: Partition
    solver: SolverName


class StepOptions(BlockOptions, total=False):
    """The blocks, and how Adam's two moments are kept."""

    nesterov: bool
    bias_correction: bool
    mu_dtype: jax.typing.DTypeLike | None
    nu_bits: int | None


class Options(BlockOptions, total=False):
    """What every optimizer with blocks takes."""

    weight_decay: Rate | None
    mask: Mask


class AdamOptions(Options, StepOptions):
    """What an optimizer takes that has blocks and both of Adam's moments."""


_DEFAULTS = {"solver": "auto", "nesterov": False, "bias_correction": True}
"""Every other option is None by default. That includes `weight_decay`, since a default of 0 would add a stage to the
state of an alias that was released without one, and a hyperparameter to that of `optax.inject_hyperparams`."""


def alias(**own_defaults: object) -> Callable[[Alias], Alias]:
    """Spells out a function's `**shared: Unpack[Options]` in its signature and its docstring.

    So `help` and `optax.inject_hyperparams` see each option with its default, and the function is handed all of them.
    """

    def decorate(function: Alias) -> Alias:
        signature = _spelled_out(inspect.signature(function), _DEFAULTS | own_defaults)

        @functools.wraps(function)
        def with_defaults(*args: Any, **kwargs: Any) -> optax.GradientTransformation:
            try:
                given = signature.bind(*args, **kwargs)
            except TypeError as error:
                arguments = ", ".join(signature.parameters)
                raise TypeError(f"{function.__name__}() {error}. Its arguments are {arguments}.") from None
            given.apply_defaults()
            return function(**given.arguments)

        with_defaults.__signature__ = signature  # type: ignore[attr-defined]
        if function.__doc__:  # Python's -OO removes it.
            with_defaults.__doc__ = descriptions.completed(function.__doc__, signature.parameters)
        return cast(Alias, with_defaults)

    return decorate


def _spelled_out(signature: inspect.Signature, defaults: Mapping[str, object]) -> inspect.Signature:
    """The signature with one keyword argument for each option, in place of any `**shared`.

    It has no annotations, since `help` would expand those to a dozen lines of unions.
    """
    parameters = []
    for own in signature.parameters.values():
        if own.kind == own.VAR_KEYWORD:
            (options,) = get_args(own.annotation)
            for name in options.__annotations__:
                parameters.append(inspect.Parameter(name, own.KEYWORD_ONLY, default=defaults.get(name)))
        else:
            parameters.append(own.replace(annotation=own.empty))
    return inspect.Signature(parameters)
