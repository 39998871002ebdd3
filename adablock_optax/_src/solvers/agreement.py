"""Has the processes of a job agree on whether a solver can be used.

If one process fell back alone, its program would differ from the others', and the job would drift apart or hang. So
each question is settled once, in the key-value store of `jax.distributed`, where the first answer to be written stands:

1. A process that has an obstacle writes it.
2. All wait for one another, but not for long: some code, such as a line of logging, runs in one process only.
3. Each writes that there is no obstacle, which fails if there is an answer already, and then reads the answer.

Only a process that has an obstacle and arrives after the others have stopped waiting cannot follow it, and raises.
"""

import contextlib
import functools

import jax

from adablock_optax._src.solvers import platforms

PATIENCE_MS = 60_000
_NO_OBSTACLE = "none"


def shared_obstacle(platform: str, question: str, own: str | None) -> str | None:
    """This process's obstacle, or another's, or None if no process has one.

    Args:
        platform: The solver's. Only the default backend's programs span processes.
        question: What was tried, in the same words in every process.
        own: What this process found.
    """
    if not jax.distributed.is_initialized() or platform != platforms.backend_platform():
        return own
    answer = _answer(f"adablock_optax/{question}", own)
    if answer != _NO_OBSTACLE:
        return own or answer
    if own is not None:
        raise RuntimeError(
            f"Process {jax.process_index()} cannot use the native solver, and the other processes have already gone on "
            f'with it. {own} Or give solver="eigh" to every process, and in a chain of your own to both '
            "`block_moments` and `precondition`."
        )
    return None


@functools.cache
def _answer(key: str, own: str | None) -> str:
    # JAX has no public name for the store. Its public collectives would hang, or pair up with one of the user's, if
    # some process never asked.
    from jax._src.distributed import global_state

    store = global_state.client
    assert store is not None
    if own is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            store.key_value_set(key, f"In process {jax.process_index()}: {own}")
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        store.wait_at_barrier(key, PATIENCE_MS)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        store.key_value_set(key, _NO_OBSTACLE)
    return store.blocking_key_value_get(key, PATIENCE_MS)
