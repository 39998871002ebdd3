"""PPO on the cart and pole of Barto, Sutton and Anderson (1983). It is a script, in the form of the manual's recipes.

It trains 16 agents side by side, since one agent's return says little. Each sees 32,768 steps of the environment.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import adablock_optax as ab

AGENTS, CARTS, HORIZON, EPOCHS, MINIBATCHES, LONGEST_EPISODE = 16, 8, 64, 4, 4, 500
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2

seed, steps = 0, 1024
schedule = optax.warmup_cosine_decay_schedule(0, 0.02, steps // 20, steps)
tx = ab.adablock(schedule, b1=0.5, b2=0.9999)
clipped_tx = optax.chain(optax.clip_by_global_norm(0.5), tx)


class ActorAndCritic(nn.Module):
    """Two networks, each with two hidden layers of 32 units."""

    @nn.compact
    def __call__(self, cart: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log probabilities of pushing left and right, and the value."""
        actor, critic = (nn.tanh(nn.Dense(32)(nn.tanh(nn.Dense(32)(cart)))) for _ in range(2))
        logits = nn.Dense(2, kernel_init=nn.initializers.orthogonal(0.01))(actor)
        return nn.log_softmax(logits), nn.Dense(1)(critic)[..., 0]


network = ActorAndCritic()


def new_carts(key: jax.Array) -> jax.Array:
    """Each cart's position, speed, pole angle and rate of turn."""
    return jax.random.uniform(key, (CARTS, 4), minval=-0.05, maxval=0.05)


def pushed(carts: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The carts 0.02 s later, and which have failed. A cart weighs 1 kg, and its pole of 1 m weighs 0.1 kg."""
    _, speed, angle, turn = carts.T
    push = (20 * actions - 10 + 0.05 * turn**2 * jnp.sin(angle)) / 1.1
    spin = (9.8 * jnp.sin(angle) - push * jnp.cos(angle)) / (0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1))
    carts += 0.02 * jnp.stack([speed, push - 0.05 * spin * jnp.cos(angle) / 1.1, turn, spin], axis=1)
    return carts, (jnp.abs(carts[:, 0]) > 2.4) | (jnp.abs(carts[:, 2]) > jnp.radians(12))


def play(params: Any, carts: jax.Array, key: jax.Array, length: int) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The last carts, and what happened at each step. A cart that fails starts again."""

    def act(carts: jax.Array, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        action_key, restart_key = jax.random.split(key)
        policy, value = network.apply(params, carts)
        actions = jax.random.categorical(action_key, policy)
        moved, failed = pushed(carts, actions)
        seen = {"carts": carts, "actions": actions, "policy": policy, "value": value, "failed": failed}
        return jnp.where(failed[:, None], new_carts(restart_key), moved), seen

    return jax.lax.scan(act, carts, jax.random.split(key, length))


def advantages(seen: dict[str, jax.Array], last_value: jax.Array) -> jax.Array:
    """The generalized advantage estimate. Every step earns 0.1, which keeps the values near the critic's scale."""
    goes_on = DISCOUNT * ~seen["failed"]
    surprises = 0.1 + goes_on * jnp.concatenate([seen["value"][1:], last_value[None]]) - seen["value"]

    def earlier(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (now[0] + TRACE_DECAY * now[1] * later,) * 2

    return jax.lax.scan(earlier, jnp.zeros(CARTS), (surprises, goes_on), reverse=True)[1]


def loss(params: Any, batch: dict[str, jax.Array]) -> jax.Array:
    """The clipped objective, the critic's error, and a small reward for entropy."""
    policy, value = network.apply(params, batch["carts"])
    ratio = jnp.exp(jnp.take_along_axis(policy - batch["policy"], batch["actions"][:, None], axis=1)[:, 0])
    advantage = jax.nn.standardize(batch["advantage"])
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    error = value - batch["value"] - batch["advantage"]
    return jnp.mean(-gain + 0.5 * error**2 + 0.01 * jnp.sum(jnp.exp(policy) * policy, axis=1))


def play_and_learn(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    """One round of PPO, and the mean return of the policy that it ends with."""
    params, state, carts = carry
    play_key, order_key, start_key, test_key = jax.random.split(key, 4)
    carts, seen = play(params, carts, play_key, HORIZON)
    seen["advantage"] = advantages(seen, network.apply(params, carts)[1])

    def learn(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[rows], seen)
        updates, state = clipped_tx.update(jax.grad(loss)(carry[0], batch), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    orders = jax.vmap(lambda key: jax.random.permutation(key, CARTS * HORIZON))(jax.random.split(order_key, EPOCHS))
    (params, state), _ = jax.lax.scan(learn, (params, state), orders.reshape(EPOCHS * MINIBATCHES, -1))
    failures = play(params, new_carts(start_key), test_key, LONGEST_EPISODE)[1]["failed"]
    return (params, state, carts), jnp.sum(jnp.cumsum(failures, axis=0) == 0) / CARTS


def train(key: jax.Array) -> jax.Array:
    """One agent's return after each round."""
    init_key, cart_key, key = jax.random.split(key, 3)
    params = network.init(init_key, jnp.zeros(4))
    start = params, clipped_tx.init(params), new_carts(cart_key)
    return jax.lax.scan(play_and_learn, start, jax.random.split(key, steps // (EPOCHS * MINIBATCHES)))[1]


returns = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(seed), AGENTS))
