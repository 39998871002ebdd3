"""Has XLA compile the optimizers for an A100 on a machine with no GPU, and checks the programs that it makes.

It needs JAX's CUDA plugin, so it is a command of its own and no part of the tests. CONTRIBUTING.md says how to run it.
Nothing is run: it shows what a GPU would store and exchange, and nothing of its speed or its results.
"""

import argparse
import math
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import adablock_optax as ab
from adablock_optax._src.solvers.native import cuda
from benchmarks.harness import results
from benchmarks.render.tables import markdown
from benchmarks.timing import traffic
from tests import family

# NVIDIA's figures for the A100 with 80 GB, in the fields of XLA's GpuTargetConfigProto.
CARD = {
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 163 * 2**10,
    "shared_memory_per_core": 164 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 40 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 2039 * 10**9,
}
LEAF = (8192, 8192)
"""So large that each of four devices has many chunks of blocks."""
LAYOUTS = {
    "first axis": ((1024, 4096), ab.Blocks(16, 0)),
    "last axis": ((4096, 1024), ab.Blocks(16, 1)),
    "short last block": ((1030, 4096), ab.Blocks(16, 0)),
    "short last block, last axis": ((4096, 1030), ab.Blocks(16, 1)),
    "convolution": ((3, 3, 256, 512), ab.Blocks(16, 2)),
    "adjacent axes": ((512, 250, 3, 3), ab.Blocks(16, (1, 2, 3))),
    "axes out of order": ((3, 3, 250, 512), ab.Blocks(16, (2, 0, 1))),
    "blocks of 32": ((1030, 4096), ab.Blocks(32, 0)),
    "blocks of 256": ((3, 3, 300, 64), ab.Blocks(256, 2)),
    "groups": ((512, 512), ab.Groups(np.random.default_rng(0).permutation(512**2).reshape(512, 512) // 15)),
}
MOST_FOR_V = 8
"""The temporary bytes a weight that V's update may take."""
FAILED = "FAILED"


def a100s():
    """Four devices that can be compiled for."""
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    description = (
        f'platform_name: "CUDA" device_description_str: "A100" dnn_version_info {{ major: 9 }} '
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: 8 }} }}"
    )
    return topologies.get_topology_desc(platform="cuda", topology="1x1x4", target_config=description).devices


def compile_step(step, tx, shape, mesh, spec):
    """`step(gradients, state, params)`, with its state donated, for one kernel that is split over the mesh."""

    def placed(array):
        sharding = NamedSharding(mesh, spec if array.ndim else PartitionSpec())
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    params = {"kernel": jax.ShapeDtypeStruct(shape, np.float32)}
    arguments = jax.tree.map(placed, (params, jax.eval_shape(tx.init, params), params))
    return jax.jit(step, donate_argnums=1).lower(*arguments).compile()


def largest_exchange(program):
    """The most numbers that any one collective delivers."""
    arrays = traffic.ARRAY.findall(" ".join(traffic.COLLECTIVE.findall(program)))
    return max((math.prod(map(int, shape.split(","))) for _, shape in arrays if shape), default=0)


def update_of_v(name, solver, mesh):
    """The temporary bytes a weight of `block_moments` alone."""
    shape, rule = LAYOUTS[name]
    tx = ab.block_moments(partition=rule, solver=solver)
    compiled = compile_step(lambda *arguments: tx.update(*arguments)[1], tx, shape, mesh, PartitionSpec())
    temporary = compiled.memory_analysis().temp_size_in_bytes / math.prod(shape)
    return round(temporary, 1) if temporary <= MOST_FOR_V else f"{FAILED}: {temporary:.1f}"


def whole_update(name, solver, mesh, spec):
    """The temporary bytes for each weight that a device holds.

    Only V or a sketch is larger than the leaf, or than a rotation's basis and Gram matrix together.
    """
    tx = family.make(name, solver, **({} if solver is None else {"partition": ab.fan_in(16)}))
    compiled = compile_step(tx.update, tx, LEAF, mesh, spec)
    if largest_exchange(compiled.as_text()) > (2 if "rotated" in name else 1) * math.prod(LEAF):
        return f"{FAILED}: the state is gathered"
    if solver == "native" and cuda.CudaSolver.target not in compiled.as_text():
        return f"{FAILED}: no native call"
    return round(compiled.memory_analysis().temp_size_in_bytes * mesh.size / math.prod(LEAF), 1)


def newest(rows):
    """Of the rows whose first cells are equal, only the last."""
    return list({next(iter(row.values())): row for row in rows}.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    solvers, optimizers = ["native", "portable", "eigh"], list(family.OPTIONS | family.VARIANTS)
    parser.add_argument("--solvers", nargs="+", choices=solvers, default=solvers)
    parser.add_argument("--optimizers", nargs="+", choices=optimizers, default=optimizers, metavar="NAME")
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=list(LAYOUTS), metavar="NAME")
    parser.add_argument("--output", type=Path, help="a result file to write the tables to. It keeps its other rows.")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    devices = a100s()
    if "native" in args.solvers and (obstacle := cuda.CudaSolver(needs_device=False).obstacle(16)):
        parser.error(f"{obstacle} Or leave it out of --solvers.")

    one = Mesh(devices[:1], "x")
    placements = [
        (one, PartitionSpec()),
        (Mesh(devices, "x", axis_types=(AxisType.Auto,)), PartitionSpec("x")),
        (Mesh(devices, "x", axis_types=(AxisType.Explicit,)), PartitionSpec(None, "x")),
    ]

    def of_optimizer(name):
        solvers = [None] if "ada_fd" in name or name == "rotated_adam" else args.solvers
        return {
            solver or "no solver": [whole_update(name, solver, *placement) for placement in placements]
            for solver in solvers
        }

    tables = {
        "m and V on an A100": [
            {"layout": name} | {solver: update_of_v(name, solver, one) for solver in args.solvers}
            for name in tqdm(args.layouts)
        ],
        "the update on an A100": [{"optimizer": name} | of_optimizer(name) for name in tqdm(args.optimizers)],
    }
    print("Temporary bytes a weight. A whole update's are on one device / four, Auto / four, Explicit.")
    for name, rows in tables.items():
        print(f"\n{name}\n{markdown(rows)}")
    if args.output:
        earlier = results.read(args.output).get("tables", {})
        results.write(args.output, tables={name: newest([*earlier.get(name, ()), *tables[name]]) for name in tables})
    sys.exit(FAILED in str(tables))


if __name__ == "__main__":
    main()
