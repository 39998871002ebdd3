"""What is measured, with the most important first. A part has at most 16 rows, or else only quick ones."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab
from adablock_optax._src.solvers import platforms
from benchmarks import language
from benchmarks.accelerator import accuracy, speed
from benchmarks.accelerator.processes import Job, Measurement
from benchmarks.baselines.muon import hidden_kernels
from benchmarks.baselines.plain_adablock import plain_adablock
from benchmarks.harness.contest import Contender
from benchmarks.harness.training import Setting
from benchmarks.tasks import full_size, modern, physics

Rows = dict[tuple[str, str], Job]
"""Each row's job, by the names of its table and of the row."""

CASES = [
    *((16, 0, "plain"), (16, 1, "plain"), (32, 0, "plain"), (32, 1, "plain"), (8, 0, "plain"), (16, 0, "16 bits")),
    *((32, 1, "16 bits"), (16, 1, "bounds"), (8, 0, "amsgrad"), (4, 1, "plain"), (9, 0, "plain"), (10, 0, "bounds")),
    *((25, 1, "amsgrad"), (40, 1, "bounds"), (64, 0, "plain"), (65, 1, "plain")),
]
"""The size of the blocks, their axis and the method. They take every CUDA kernel, at its own size or a padded one."""
EIGH_ROUTINES = {"cpu": ["QR"], "cuda": ["QR", "JACOBI"], "tpu": ["JACOBI"], "other": []}
"""Those that JAX offers on each platform for small matrices."""
LANGUAGE_STEPS = 1500
RATES = (0.003, 0.001, 0.009)
"""Of the language contest. Muon's are twice these, as its best rates are on the smaller models."""


class Machine(NamedTuple):
    """The kind of device, its name, and whether the models are to be tiny."""

    platform: str
    card: str
    small: bool

    @property
    def solver(self) -> str:
        """The quick one. It is named, so that a row fails where the default would turn to eigh."""
        return "native" if self.platform in ("cpu", "cuda") else "portable"


class Part(NamedTuple):
    """Rows that compile together, and their share of the time."""

    share: float
    rows: Rows


def survey() -> Measurement:
    """The job that finds the device. A TPU serves one process at a time, so the command's own must not touch it."""
    return lambda: {"platform": platforms.default_platform(), "card": jax.devices()[0].device_kind}


def burgers() -> full_size.Workload:
    """Three layers of width 32 on 512 points. So small a step is bound by its launches."""
    task = physics.task("burgers")
    return full_size.Workload(task.model, {name: jnp.asarray(x[None]) for name, x in task.train.items()})


def optimizers(solver: str) -> dict[str, speed.Optimizer]:
    """The two rivals, and then ours."""
    blocks = partial(ab.adablockw, solver=solver)
    return {
        "AdamW": optax.adamw,
        "Muon": partial(optax.contrib.muon, muon_weight_dimension_numbers=hidden_kernels),
        "adablockw": blocks,
        "rotated_adam": ab.rotated_adam,
        "rotated_adam, every=10": partial(ab.rotated_adam, every=10),
        "rotated_adablock, b=32, every=2": partial(ab.rotated_adablock, solver=solver, block_size=32, every=2),
        "adablock_muon": partial(ab.adablock_muon, solver=solver),
    }


def _on_the_tree(job: Callable[[Any], Measurement], workload: Callable[..., full_size.Workload], small: bool) -> Any:
    """Gives a job the shapes of a model's parameters. A tiny run has those of one layer, whatever the model."""
    shapes = jax.eval_shape(lambda: workload(small).init())["params"]
    return job(jax.eval_shape(lambda: {"kernel": jnp.ones((16, 8)), "bias": jnp.ones(8)}) if small else shapes)


def _copy_of_the_state(shapes: Any) -> Measurement:
    return speed.copy(ab.describe(shapes, block_size=16).state_bytes // 4)


def updates(machine: Machine, title: str, workload: Callable[..., full_size.Workload], in_detail: bool) -> Rows:
    """The update alone, on a model's tree."""
    field, warm = optimizers(machine.solver), 1 if machine.small else speed.WARM_STEPS
    if in_detail:
        blocks = field["adablockw"]
        field |= {f"adablockw, b={size}": partial(blocks, block_size=size) for size in (32, 8, 64)}
        field |= {f"adablockw, b={size}, 8 bits": partial(blocks, block_size=size, nu_bits=8) for size in (16, 32)}
        for name, solver in {"m and V alone": machine.solver, "m and V alone, in plain JAX": "portable"}.items():
            field[name] = partial(speed.stage_alone, partial(ab.block_moments, solver=solver))
    jobs = {name: partial(speed.update, optimizer, warm=warm) for name, optimizer in field.items()}
    jobs["a copy of adablockw's state"] = _copy_of_the_state
    return {(f"{title}: the update", x): partial(_on_the_tree, job, workload, machine.small) for x, job in jobs.items()}


def slow_solvers(machine: Machine) -> Rows:
    """The update on one leaf. Its time a weight shows what a whole model would take."""
    field = {"AdamW": optax.adamw, "ada_fd": ab.ada_fd}
    for solver in dict.fromkeys([machine.solver, "portable", "eigh"]):
        field[f"adablockw, {solver}"] = partial(ab.adablockw, solver=solver)
    field["block_amsgrad"] = partial(ab.block_amsgrad, solver=machine.solver)
    for name in EIGH_ROUTINES[machine.platform]:
        routine = jax.lax.linalg.EighImplementation[name]
        field[f"plain vmap(eigh), {name}"] = partial(plain_adablock, size=16, implementation=routine)
    leaf = jax.ShapeDtypeStruct((32, 32) if machine.small else (512, 512), jnp.float32)
    return {("One leaf: the update", x): partial(speed.update, tx, leaf, 32, slow=True) for x, tx in field.items()}


def whole_steps(machine: Machine) -> Rows:
    """Every optimizer on the physics network, and the main ones on the large models."""
    field = optimizers(machine.solver) | {"ada_fd": ab.ada_fd}
    main = ["AdamW", "adablockw", "rotated_adam", "Muon"]
    models = {
        "Physics network": (burgers, field, speed.WARM_STEPS),
        "GPT-2 small": (partial(full_size.gpt2, machine.small), main, 20),
        "ResNet-18": (partial(full_size.resnet18, machine.small), main[:2], 20),
    }
    return {
        (f"{title}: a whole step", name): partial(speed.whole_step, field[name], workload, 1 if machine.small else warm)
        for title, (workload, names, warm) in models.items()
        for name in names
    }


def errors(machine: Machine, solver: str) -> Rows:
    """One leaf has unaligned rows that end in a short block, and the other has neither. Tiny blocks are of 4."""
    rows = {}
    for size, axis, method in CASES:
        if solver != "portable" or method not in ("bounds", "amsgrad"):  # For those it hands over to eigh.
            actual, shapes = (4, [(3, 6)]) if machine.small else (size, [(67, 2 * size + 3), (128, 4 * size)])
            job = partial(accuracy.check, solver, actual, axis, method, shapes)
            rows[f"The {solver} solver against float64", f"b={size}, axis {axis}, {method}"] = job
    return rows


def check(machine: Machine) -> list[Part]:
    """The parts of the plain command."""
    other_solvers = [errors(machine, solver) for solver in ("portable", "eigh") if solver != machine.solver]
    return [
        Part(10, updates(machine, "GPT-2 small", full_size.gpt2, in_detail=True)),
        Part(4, errors(machine, machine.solver)),
        Part(12, whole_steps(machine)),
        Part(6, slow_solvers(machine) | updates(machine, "ResNet-18", full_size.resnet18, in_detail=False)),
        Part(4, {key: job for rows in other_solvers for key, job in rows.items()}),
    ]


def _language_run(machine: Machine, optimizer: Any, knobs: Mapping[str, float]) -> Measurement:
    contest = dataclasses.replace(language.SMALL, contenders={"": Contender(optimizer, knobs)})
    setting = Setting(knobs, 3 if machine.small else LANGUAGE_STEPS)
    return speed.training_run(contest, partial(modern.six_layers, machine.small), "", setting)


def language_contest(machine: Machine) -> list[Part]:
    """The one part of `--language`. Every optimizer has the same momentum and weight decay, and three rates."""
    field = {
        "AdamW": (partial(optax.adamw, b2=0.99), 1),
        "Muon": (partial(optax.contrib.muon, beta=0.9, consistent_rms=0.2), 2),
        "adablockw": (partial(ab.adablockw, b2=0.99, solver=machine.solver), 1),
        "rotated_adam": (ab.rotated_adam, 1),
    }
    knobs, rows = {"weight_decay": 0.1, "head_rate": 0.005, "embedding_rate": 0.05}, {}
    for rate in RATES:
        for name, (optimizer, factor) in field.items():
            job = partial(_language_run, machine, optimizer, knobs | {"rate": factor * rate})
            rows["The language contest", f"{name}, rate {factor * rate:g}"] = job
    return [Part(1, rows)]
