"""Walks a jaxpr and those inside it, with a `Value` standing for each array."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adablock_optax._src.axes import moves
from adablock_optax._src.axes.ledger import Ledger
from adablock_optax._src.axes.moves import shape_of
from adablock_optax._src.axes.products import follow_product
from adablock_optax._src.axes.sides import PRODUCTS
from adablock_optax._src.axes.tracks import Origin, Value, joined

CALLS = {"jit", "closed_call", "call", "eval_jaxpr", "remat2", "checkpoint", "shard_map", "composite"}
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"}
_BODY_PARAMETERS = ("jaxpr", "call_jaxpr", "call")


def _open(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """The jaxpr itself, whether or not it comes closed over its constants."""
    return jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr


def _fitted(value: Value, variable: Var | Literal) -> Value:
    """The value in a variable of another shape: a shard or the whole, or one turn of a `scan` or all of them."""
    shape = shape_of(variable)

    def sources(rank: int) -> list[int | None]:
        return [None, *range(rank)] if rank < len(shape) else [*range(rank - len(shape), rank)]

    return value._replace(tracks=tuple(track.moved(sources(len(track.shape)), shape) for track in value.tracks))


def _carries_no_gradient(equation: JaxprEqn, result: Var) -> bool:
    dtype = getattr(result.aval, "dtype", bool)
    return equation.primitive.name == "stop_gradient" or not jnp.issubdtype(dtype, jnp.inexact)


def _body_of(call: JaxprEqn) -> Jaxpr:
    return _open(next(call.params[key] for key in _BODY_PARAMETERS if key in call.params))


def _is_a_special_function(call: JaxprEqn, values: Sequence[Value]) -> bool:
    """Whether it calls an elementwise function of `jax.scipy.special`, whose series and quadratures need no walk."""
    if not Path(_body_of(call).debug_info.func_filename or "").match("jax/_src/scipy/special.py"):
        return False
    shapes = {track.shape for track in joined(values).tracks} | set(map(shape_of, call.outvars))
    return len(shapes - {()}) <= 1


@dataclasses.dataclass(frozen=True)
class Walk:
    """The walk through one jaxpr.

    Attributes:
        backward: Whether the jaxpr is part of a gradient that the function takes, as a physics-informed loss does.
        custom: Whether its derivative is the user's own, which may pass through integers and `stop_gradient`.
    """

    ledger: Ledger
    backward: bool = False
    custom: bool = False

    def through(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The jaxpr's results."""
        jaxpr = _open(jaxpr)
        known = dict.fromkeys(jaxpr.constvars, Value(Origin.GIVEN))
        known.update(zip(jaxpr.invars, map(_fitted, arguments, jaxpr.invars), strict=True))

        def read(variable: Var | Literal) -> Value:
            if isinstance(variable, Literal):
                return Value(Origin.GIVEN if shape_of(variable) else Origin.MADE)
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(operand) for operand in equation.invars])
            for variable, value in zip(equation.outvars, results, strict=True):
                cut = not self.custom and _carries_no_gradient(equation, variable)
                known[variable] = value._replace(tracks=(), uses=0) if cut else value
        return [read(result) for result in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, values: list[Value]) -> list[Value]:
        name = moves.name_of(equation)
        if name in moves.FOLLOW:
            return moves.FOLLOW[name](self.ledger, equation, values)
        if name in CALLS | CUSTOM_CALLS and _is_a_special_function(equation, values):
            return moves.follow_move(self.ledger, equation, values)
        # JAX marks a backward pass only in the names that it gives to profilers.
        backward = self.backward or bool(re.search(r"\btranspose\(", str(equation.source_info.name_stack)))
        if name in PRODUCTS:
            return follow_product(self.ledger, equation, values, backward)
        inside = Walk(self.ledger, backward, self.custom or name in CUSTOM_CALLS)
        enter = {"scan": inside._scan, "while": inside._while, "cond": inside._cond}.get(name)
        if name in CALLS | CUSTOM_CALLS:
            enter = inside._call
        if enter is None:
            return moves.follow_unknown(self.ledger, equation, values)
        return list(map(_fitted, enter(equation, values), equation.outvars))

    def _call(self, equation: JaxprEqn, values: list[Value]) -> list[Value]:
        return self.through(_body_of(equation), values)

    def _cond(self, equation: JaxprEqn, values: list[Value]) -> list[Value]:
        branches = [self.through(branch, values[1:]) for branch in equation.params["branches"]]
        return [joined(alternatives) for alternatives in zip(*branches, strict=True)]

    def _while(self, equation: JaxprEqn, values: list[Value]) -> list[Value]:
        values, constants = values[equation.params["cond_nconsts"] :], equation.params["body_nconsts"]
        body = equation.params["body_jaxpr"]
        return _until_settled(lambda carry: self.through(body, values[:constants] + carry), values[constants:])

    def _scan(self, equation: JaxprEqn, values: list[Value]) -> list[Value]:
        """The operands are constants, carries and stacks. The results are carries and stacks.

        How JAX counts them changes between versions, but only a stack has one dimension fewer inside the body.
        """
        body = _open(equation.params["jaxpr"])

        def unstacked(outside: Sequence[Var | Literal], inside: Sequence[Var | Literal]) -> int:
            return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outside, inside, strict=True))

        stop = unstacked(equation.invars, body.invars)
        start = stop - unstacked(equation.outvars, body.outvars)
        return _until_settled(
            lambda carry: self.through(body, values[:start] + carry + values[stop:]), values[start:stop]
        )


def _until_settled(body: Callable[[list[Value]], list[Value]], carry: list[Value]) -> list[Value]:
    """Walks a loop's body until its carry, which comes first among its results, holds nothing new."""
    while True:
        results = body(carry)
        wider = [joined(pair) for pair in zip(carry, results, strict=False)]
        if wider == carry:
            return carry + results[len(carry) :]
        carry = wider
