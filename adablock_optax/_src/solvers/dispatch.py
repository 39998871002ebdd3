"""Picks a leaf's solver for each platform, and says so when that is the slow one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from adablock_optax._src.basics import checks, messages, trees
from adablock_optax._src.execution import jobs
from adablock_optax._src.solvers import custom, platforms
from adablock_optax._src.solvers.diagonal import DiagonalSolver
from adablock_optax._src.solvers.eigh import EighSolver
from adablock_optax._src.solvers.interface import CodeSolver, Solver
from adablock_optax._src.solvers.native.cpu import CpuSolver
from adablock_optax._src.solvers.native.cuda import CudaSolver
from adablock_optax._src.solvers.native.solver import NativeSolver
from adablock_optax._src.solvers.portable import PortableSolver
from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage import products
from adablock_optax._src.storage.encoding import Coded, Rates, Sample

SolverName = Literal["auto", "native", "portable", "eigh"] | Solver
"""What `solver=` takes."""

CANDIDATES: dict[str, tuple[Solver, ...]] = {
    "auto": (CpuSolver(), CudaSolver(), PortableSolver(only_on="tpu")),
    "native": (CpuSolver(), CudaSolver(needs_device=False)),
    "portable": (PortableSolver(), EighSolver()),
    "eigh": (EighSolver(),),
}
"""The solvers that each name tries, in order. If none will do, "auto" takes eigh and the others raise."""

LARGE_LEAF = 2**14
"""From so many weights on, eigh adds some tens of milliseconds to every step on a CPU."""

_warn_once = messages.warn_once()


@dataclasses.dataclass(frozen=True)
class Choice:
    """A solver for each platform. Only when JAX lowers a function is it known which one runs."""

    cpu: Solver
    cuda: Solver
    tpu: Solver
    other: Solver

    @property
    def expected(self) -> Solver:
        """The one for the default device."""
        return getattr(self, platforms.default_platform())

    @property
    def most_in_a_loop(self) -> int:
        """How many leaves with this choice may share one compiled loop."""
        return jobs.MOST_IN_A_LOOP if self.expected.slow_to_compile else 1

    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int) -> Solution:
        """The kernel to give to a layout."""
        if size == 1:  # Also for the lone coordinates among a leaf's `Groups`.
            return DiagonalSolver().solve(operands, scalars, size, axis, "other")

        def branch(solver: Solver, platform: str, operands: Operands, scalars: Scalars) -> Solution:
            if isinstance(solver, CodeSolver):
                return solver.solve(operands, scalars, size, axis, platform)
            return custom.solve(solver, operands, scalars, size, axis, platform)

        return self._on_any_platform(branch, operands, scalars)

    def accumulate_floats(self, arrays: tuple[jax.Array, jax.Array], rates: Rates, size: int, axis: int) -> jax.Array:
        """The kernel that adds a gradient to V in floats."""

        def branch(solver: Solver, platform: str, arrays: tuple[jax.Array, jax.Array], rates: Rates) -> jax.Array:
            accumulate = solver.accumulate_floats if isinstance(solver, NativeSolver) else products.accumulate
            return accumulate(arrays, rates, size, axis)

        return self._on_any_platform(branch, arrays, rates)

    def accumulate_codes(self, sample: Sample, rates: Rates, size: int, axis: int) -> Coded:
        """The kernel that adds a gradient to V's codes."""
        if size == 1:
            vector, (variance, codes), _ = sample
            return Coded(products.added_to_variances(variance, vector, rates), codes)

        def branch(solver: Solver, platform: str, sample: Sample, rates: Rates) -> Coded:
            able = solver if isinstance(solver, CodeSolver) else EighSolver()
            return able.accumulate_codes(sample, rates, size, axis, platform)

        return self._on_any_platform(branch, sample, rates)

    def _on_any_platform(self, branch: Callable[..., trees.Tree], *arguments: trees.PyTree) -> trees.Tree:
        """`branch(solver, platform, *arguments)`, for the platform that the function is lowered to."""

        def scoped(platform: str, *arguments: trees.PyTree) -> trees.Tree:
            solver = getattr(self, platform)
            with jax.named_scope(solver.name):
                return branch(solver, platform, *arguments)

        branches = {platform: functools.partial(scoped, platform) for platform in platforms.PLATFORMS}
        return jax.lax.platform_dependent(*arguments, default=branches.pop("other"), **branches)


def check_name(solver: SolverName) -> None:
    """Raises unless `solver` is one, or names one."""
    if not isinstance(solver, Solver) and not (isinstance(solver, str) and solver in CANDIDATES):
        raise ValueError(f"`solver` must be one of {tuple(CANDIDATES)} or an ab.Solver, got {messages.shown(solver)}.")


class Needs(NamedTuple):
    """What a leaf asks of a solver.

    Attributes:
        sizes: The block sizes with which the leaf's layout calls its kernel.
        dtype: The state's.
        codes: Whether V is kept in codes.
        eigenvalues: Whether the solve has bounds or peaks.
    """

    sizes: Sequence[int]
    dtype: np.dtype
    codes: bool = False
    eigenvalues: bool = False


def choose(solver: SolverName, needs: Needs, weights: int, leaf: str) -> Choice:
    """The solvers for a leaf.

    Args:
        solver: As the user gave it.
        needs: The leaf's.
        weights: How many the leaf has.
        leaf: What to call the leaf in an error or a warning.
    """
    if max(needs.sizes) == 1:
        return Choice(*[DiagonalSolver()] * len(platforms.PLATFORMS))
    chosen = {}
    for platform in platforms.PLATFORMS:
        found = _first_that_will_do(solver, platform, needs)
        if isinstance(found, Solver):
            chosen[platform] = found
            continue
        chosen[platform] = EighSolver()
        if solver == "auto":
            _warn_of_eigh(platform, found, weights, leaf)
        elif platform == platforms.default_platform():
            raise type(found)(f"{leaf}: {found}")
    return Choice(**chosen)


def choose_quietly(solver: SolverName, needs: Needs) -> Choice:
    """The solvers for V's update in floats. Plain JAX does that well enough, so only the solve warns or raises."""
    found = {platform: _first_that_will_do(solver, platform, needs) for platform in platforms.PLATFORMS}
    return Choice(**{platform: own if isinstance(own, Solver) else EighSolver() for platform, own in found.items()})


def _first_that_will_do(solver: SolverName, platform: str, needs: Needs) -> Solver | ValueError | RuntimeError:
    """A solver, or why there is none: a ValueError for unsuitable blocks, and else a RuntimeError."""
    failure: ValueError | RuntimeError = NotImplementedError(
        f'This device ({platform}) has no native solver. solver="portable" may be quicker than eigh, and `radablock` '
        "solves fewer leaves a step."
    )
    sizes = [size for size in needs.sizes if size > 1]
    for candidate in (solver,) if isinstance(solver, Solver) else CANDIDATES[solver]:
        if not candidate.runs_on(platform):
            continue
        tests = [candidate.obstacle]
        if needs.codes and isinstance(candidate, CodeSolver):
            tests.append(candidate.obstacle_to_codes)
        if needs.eigenvalues and not candidate.finds_eigenvalues:
            failure = ValueError(f"Clipping and AMSGrad need eigenvalues, and the {candidate.name} solver finds none.")
        elif refusal := next(filter(None, (candidate.refusal(size, needs.dtype) for size in sizes)), None):
            failure = ValueError(refusal)
        elif obstacle := next(filter(None, (test(size) for test in tests for size in sizes)), None):
            failure = RuntimeError(obstacle)
        else:
            return candidate
    return failure


def _warn_of_eigh(platform: str, cause: Exception, weights: int, leaf: str) -> None:
    """Warns once for each kind of cause: always on a GPU or for a broken library, and otherwise for a large leaf."""
    in_use = platform in (platforms.default_platform(), platforms.backend_platform())
    matters = platform in ("cuda", "other") or type(cause) is RuntimeError or weights >= LARGE_LEAF
    if in_use and matters:
        message = f'{leaf}: solver="auto" is using eigh, which is far slower. {cause} solver="eigh" silences this.'
        _warn_once(message, kind=(platform, type(cause)))


def solver_in_use(solver: SolverName = "auto", block_size: int = 16, dtype: jax.typing.DTypeLike = "float32") -> str:
    """Names the solver that blocks like these get on the default device: "native", "portable", "eigh" or "diagonal".

    It chooses just as `update` does without clipping or AMSGrad. So it runs the GPU's check, warns if "auto" falls
    back to eigh, and raises if "native" cannot run.

    Args:
        solver: As given to the optimizer.
        block_size: The size of the blocks.
        dtype: The parameters' dtype. Those narrower than float32 are solved in float32, and so is float64 unless
            JAX's 64-bit mode is on.

    Examples:
        >>> ab.solver_in_use("eigh"), ab.solver_in_use(block_size=1)
        ('eigh', 'diagonal')
    """
    check_name(solver)
    size = checks.static_int("block_size", block_size, 1)
    state_dtype = trees.state_dtype(jax.dtypes.canonicalize_dtype(checks.float_dtype("dtype", dtype)))
    return choose(solver, Needs([size], state_dtype), size, f"Blocks of {size}").expected.name
