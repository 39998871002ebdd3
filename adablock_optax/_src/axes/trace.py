"""Finds each leaf's role by tracing a forward pass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from adablock_optax._src.axes.ledger import Ledger
from adablock_optax._src.axes.roles import Axes, Role, Unclear
from adablock_optax._src.axes.tracks import Origin, Track, Value, joined
from adablock_optax._src.axes.walk import Walk
from adablock_optax._src.basics import messages, trees


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _jaxpr_of(function: Callable[..., trees.PyTree], arguments: trees.PyTree) -> ClosedJaxpr:
    """Traces `function(*args, **kwargs)`. Its jaxpr takes the arguments' arrays, and their other leaves are static."""
    leaves, structure = jax.tree.flatten(arguments)

    def of_arrays(*arrays: jax.Array) -> list[jax.Array]:
        supply = iter(arrays)
        args, kwargs = jax.tree.unflatten(structure, [next(supply) if _is_array(leaf) else leaf for leaf in leaves])
        return list(filter(_is_array, jax.tree.leaves(function(*args, **kwargs))))

    return jax.make_jaxpr(of_arrays)(*filter(_is_array, leaves))


def trace_axes(f: Callable[..., trees.PyTree], params: trees.PyTree, /, *args: object, **kwargs: object) -> Axes:
    """Reads from a forward pass which axes of each leaf are inputs, outputs, or a stack of layers or experts.

    It traces `f(params, *args, **kwargs)` and never runs it, so shapes from `jax.eval_shape` will do. Each leaf is
    followed through casts, scaling, reshapes, slices, control flow and sharding, to the dot or the convolution that
    uses it. Leaves that are unused, used in conflicting ways or lost on the way become `Unclear`, and one warning
    names them.

    Args:
        f: The loss, or any function of the parameters that runs the whole model.
        params: The tree that the optimizer will get.
        *args: The other arguments, such as a batch. Only arrays are traced, so flags and strings can be passed too.
        **kwargs: Likewise.

    Returns:
        An `Axes`, to pass as `axes` to an optimizer, `fan_in`, `describe` or `muon_dimension_numbers`.

    Examples:
        >>> def loss(params, tokens):
        ...     x = params["wte"][tokens]
        ...     for layer in range(3):
        ...         x = jnp.tanh(x @ params["wi"][:, layer] + params["b"][layer])
        ...     return jnp.sum(x @ params["out"].T)
        >>> shapes = {"wte": (50, 8), "wi": (8, 3, 8), "b": (3, 8), "out": (50, 8)}
        >>> params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        >>> ab.trace_axes(loss, params, jnp.zeros(4, int))
        Axes({
            'b': Elementwise(stack=(0,)),
            'out': Matrix(inputs=(1,), outputs=(0,), head=True),
            'wi': Matrix(inputs=(0,), outputs=(2,), stack=(1,)),
            'wte': Lookup(),
        })
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function of the parameters, such as the loss, got {type(f).__name__}.")
    leaves = [(trees.path_of(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(params) if _is_array(leaf)]
    trained = [index for index, (_, leaf) in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    if not trained:
        raise ValueError("`params` holds no floating-point array.")
    jaxpr = _jaxpr_of(f, ((params, *args), kwargs))

    ledger = Ledger([trees.shape_of(leaf) for _, leaf in leaves])
    arguments = [
        Value(Origin.GIVEN if index < len(leaves) else Origin.ARGUMENT) for index in range(len(jaxpr.in_avals))
    ]
    for index in trained:
        if all(ledger.shapes[index]):
            arguments[index] = Value(Origin.GIVEN, (Track.start(index, ledger.shapes[index]),))
    result = joined(Walk(ledger).through(jaxpr, arguments))
    live = result.uses | ledger.end(result.tracks)

    roles: dict[str, Role] = {}
    for index in trained:
        name = trees.name_of(leaves[index][0])
        if name in roles:
            raise ValueError(f"`params` has two leaves whose path is '{name}'. Rename one.")
        roles[name] = ledger.role(index, live)
    if unclear := [f"'{name}' {role.reason}" for name, role in roles.items() if isinstance(role, Unclear)]:
        advice = "To give one a role, use `axes | {path: ab.Matrix(inputs, outputs)}`."
        messages.warn(f"trace_axes leaves these diagonal: {trees.listed(unclear)}. {advice}")
    return Axes(roles)
