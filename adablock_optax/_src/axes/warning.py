"""The one warning about guessed axes, to which the blocks, a rotation and Muon all contribute."""

import contextvars
from collections.abc import Mapping

import optax

from adablock_optax._src.basics import messages, trees

_GATHERED = contextvars.ContextVar[dict[trees.Path, str] | None]("doubts", default=None)
"""While the `init` of `given_once` runs, the doubts of the stages inside it."""
_REMEDY = "pass axes=ab.trace_axes(loss, params, batch) to the optimizer, and to any fan_in that you give it"


def note(doubts: Mapping[trees.Path, str]) -> bool:
    """Hands a stage's doubts to the `given_once` around it, and says whether there is one. Each is kept once."""
    gathered = _GATHERED.get()
    if gathered is not None:
        for path, doubt in doubts.items():
            earlier = gathered.setdefault(path, doubt)
            gathered[path] = earlier if doubt in earlier else f"{earlier}, and {doubt}"
    return gathered is not None


def about(doubts: Mapping[trees.Path, str], remedy: str = _REMEDY) -> str | None:
    """The warning to give now. It is None if there are no doubts, or if they are left to a `given_once` further out."""
    if note(doubts) or not doubts:
        return None
    remarks = trees.listed([f"'{trees.name_of(path)}' {doubt}" for path, doubt in doubts.items()])
    return (
        f"The axes of some leaves are guessed from their names and shapes, and may be wrong: {remarks}. "
        f"To read them from the model, {remedy}. A run in progress then goes on from "
        "ab.migrate(state, tx.init(params), axes=axes)."
    )


def given_once(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """The same transformation, with one warning for the doubts of all its stages, however often `init` is traced."""
    warn = messages.warn_once()

    def init(params: optax.Params) -> optax.OptState:
        doubts: dict[trees.Path, str] = {}
        token = _GATHERED.set(doubts)
        try:
            state = tx.init(params)
        finally:
            _GATHERED.reset(token)
        warn(about(doubts))
        return state

    return optax.GradientTransformationExtraArgs(init, tx.update)
