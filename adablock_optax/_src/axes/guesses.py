"""A leaf's inputs and outputs, guessed from the names and the shapes that Flax and Equinox give their layers."""

from adablock_optax._src.axes.doubts import PROJECTIONS, Shape, last_names
from adablock_optax._src.axes.roles import Matrix
from adablock_optax._src.basics.trees import Path


def input_axis(path: Path, shape: Shape) -> int | None:
    """The axis along which the default partition lays its blocks. None for a vector or a lookup table."""
    module, leaf = last_names(path)
    if len(shape) < 2 or leaf in ("bias", "scale", "embedding") or (module, leaf) == ("embedding", "weight"):
        return None
    if leaf == "weight":
        return 1
    # [inputs, heads, features] has more inputs than heads. [layers, inputs, outputs] has fewer layers than inputs.
    if module in PROJECTIONS and len(shape) >= 3 and (len(shape) > 3 or shape[0] >= shape[1]):
        return -3
    return -2


def matrix(path: Path, shape: Shape) -> Matrix | None:
    """Both sides of each leaf that has an `input_axis`.

    Any axis in doubt is left to the stack. That costs a convolution little. The opposite mistake would mix layers.
    """
    module, axis = last_names(path)[0], input_axis(path, shape)
    if axis is None:
        return None
    if axis == -3:  # [..., inputs, heads, features]
        return Matrix(inputs=-3, outputs=(-2, -1))
    if axis == 1:  # [..., outputs, inputs, *window]
        window = _window_axes(module, shape[2:])
        return Matrix(inputs=tuple(range(-1 - window, 0)), outputs=-2 - window)
    if module == "out" and len(shape) >= 3 and shape[-3] * shape[-2] == shape[-1]:  # [..., heads, features, outputs]
        return Matrix(inputs=(-3, -2), outputs=-1)
    window = _window_axes(module, shape[:-2])  # [..., *window, inputs, outputs]
    return Matrix(inputs=tuple(range(-2 - window, -1)), outputs=-1)


def _window_axes(module: str, lengths: Shape) -> int:
    """How many of the last of these axes form a convolution's window: two that make a square, or else one or none."""
    is_named, is_square = "conv" in module.lower(), len(lengths) >= 2 and lengths[-1] == lengths[-2]
    if is_square and (is_named or lengths[-1] in (1, 3, 5, 7)):
        return 2
    return int(is_named and len(lengths) > 0)
