"""What a solver is."""

import abc
from typing import ClassVar

import numpy as np

from adablock_optax._src.solvers.problem import Operands, Scalars, Solution
from adablock_optax._src.storage.encoding import Coded, Rates, Sample


class Solver(abc.ABC):
    """One way to compute `clip((V̂^½ + eps I)⁻¹) m`. Subclass it as a frozen dataclass, and pass one as `solver=`.

    Attributes:
        name: What `solver_in_use` and profilers call it.
        slow_to_compile: Whether leaves that are alike should take turns in one loop, to be compiled once.
        finds_eigenvalues: Whether it takes bounds and peaks, which clipping and AMSGrad give.
    """

    name: ClassVar[str]
    slow_to_compile: ClassVar[bool] = False
    finds_eigenvalues: ClassVar[bool] = True

    def runs_on(self, platform: str) -> bool:
        """Whether it has code for "cpu", "cuda", "tpu" or "other"."""
        return True

    def refusal(self, size: int, dtype: np.dtype) -> str | None:
        """Why it does not take blocks like these, or None if it does."""
        return None

    def obstacle(self, size: int) -> str | None:
        """What keeps it from running on this machine and how to mend that, or None."""
        return None

    @abc.abstractmethod
    def solve(self, operands: Operands, scalars: Scalars, size: int, axis: int, platform: str) -> Solution:
        """Solves blocks of `size` consecutive coordinates along `axis`, of which the last may be shorter.

        Returns:
            The preconditioned direction, and the new peaks or None.
        """


class CodeSolver(Solver):
    """A built-in solver, which guards its own steps, takes V in codes, and adds gradients to them."""

    def obstacle_to_codes(self, size: int) -> str | None:
        """Like `obstacle`, for what only codes need."""
        return None

    @abc.abstractmethod
    def accumulate_codes(self, sample: Sample, rates: Rates, size: int, axis: int, platform: str) -> Coded:
        """`encoding.accumulate`, on blocks that lie as in `solve`."""
