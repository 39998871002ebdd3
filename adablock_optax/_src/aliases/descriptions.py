"""What each argument of the aliases means. It is written once, and put into the docstring of each that takes it."""

import inspect
import re
from collections.abc import Iterable

_SHARED = """
    learning_rate: A number, or a schedule of the step count.
    b1: The decay rate of the first moment m.
    b2: The decay rate of the second moment V.
    eps: Added to the root of V, so that nothing is divided by 0.
    weight_decay: Each step also subtracts `learning_rate * weight_decay * x`. Unless it is 0 or None, `update` needs
        the parameters. With None, the state has no place for a decay.
    mask: Which leaves decay: a pytree prefix of booleans, or a function from the parameters to one. By default all do.
    axes: From `trace_axes`. They say which leaves are matrices, and where their inputs and outputs lie. Without them,
        that is guessed from the leaves' names and shapes.
    block_size: The most weights in a block. It is short for `partition=fan_in(block_size, axes=axes)`, and is 16 by
        default.
    partition: Which weights form blocks, in place of what `axes` would give: a rule for all leaves, a chooser such as
        `fan_in`, or a pytree prefix of those. By default, a block holds weights that feed one output unit.
    solver: `"native"` is the C++ or CUDA solver. `"portable"` and `"eigh"` are plain JAX, and far slower. `"auto"` is
        native wherever that works, and portable on a TPU. An `ab.Solver` is taken too.
    nesterov: Whether m̂ looks one step ahead, as in `optax.nadam`.
    bias_correction: Whether m and V are corrected for their start at 0. The paper's Algorithm 1 does not correct them.
    mu_dtype: The dtype in which m is stored, by default float32 or wider. With fewer bits, the solve lowers any
        correlations in V a little, so that it does not enlarge m's rounding errors.
    nu_bits: 8 or 16 stores V in integers of so many bits. With blocks of 16, that saves 24 or 16 bytes a weight. None
        means 32: V in floats.
    num_layers: How many leaves get the block update in each step. Layers that are stacked in one array are one leaf.
    seed: With the step count, it fixes the draw, on every device and after a resume.
    final_learning_rate: Training ends as `optax.sgd(final_learning_rate * (1 - b1), momentum=b1)`, since m is an
        average where SGD's is a sum. So to end as SGD at 0.1 with momentum 0.9, pass 1.0.
    gamma: How fast the bounds close. They are within a factor of 2 of α after `1 / gamma` steps, and within 10% after
        `10 / gamma`. For a run of T steps that should end as SGD, start from `10 / T`.
    base_learning_rate: The schedule's peak. It is required unless `learning_rate` is a Python number, and so always
        under `optax.inject_hyperparams`.
    every: The steps from one refresh of the bases to the next. Each of the first 80 steps has one.
    max_size: A longer side is cut into nearly equal tiles, each with a basis of its own. None means 1,024, but with no
        tile shorter than the matrix's other side. The long side of a thin matrix is not rotated.
    precision: That of the rotation's matrix products, as in `jnp.matmul`. None follows JAX's setting, as the model's
        products do.
    sketch_size: τ, the floats kept for each weight. A leaf of d weights keeps at most d + 1, and more than 4,096
        are refused.
    delta: A hyperparameter to tune, unlike Adam's eps: outside the sketch, the gradient is divided by it. In
        float32, H's eigenvalues are also kept above a thousandth of the smallest one along which the gradient is
        more than rounding noise.
    compensate: Whether to use H = (SᵀS + (Δ + delta²) I)^½, where Δ is what the sketch has dropped from each
        direction. It is far less sensitive to `delta`.
    decay: If given, SᵀS and Δ are multiplied by it before each step, which suits networks.
"""
_PAPER = """
References:
    Yun, Lozano and Yang, "AdaBlock: SGD with Practical Block Diagonal Matrix Adaptation for Deep Learning",
    AISTATS 2022.
"""


def completed(docstring: str, arguments: Iterable[str]) -> str:
    """The docstring, with all these arguments in their order.

    What it says itself of an argument is kept. If it has no references, it cites the AdaBlock paper.
    """
    before_examples, examples = inspect.cleandoc(docstring).split("Examples:")
    summary, _, own = before_examples.partition("Args:")
    entries = _entries(_SHARED) | _entries(own)
    returns = "Returns:\n    An Optax gradient transformation.\n"
    references = "" if "References:" in examples else _PAPER
    return (
        f"{summary}Args:\n{''.join(entries[name] for name in arguments)}\n{returns}\nExamples:{examples}\n{references}"
    )


def _entries(section: str) -> dict[str, str]:
    """By argument, the line that starts with its name and the further indented lines that follow."""
    return {entry[1]: entry[0] for entry in re.finditer(r"^    (\w+): .*\n(?:        .*\n)*", section, re.MULTILINE)}
