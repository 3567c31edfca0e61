"""An agent in Haiku whose world model, actor and critic each train themselves, while a target critic follows.

It learns to steer points to the origin. The actor never sees a real reward: its loss goes through the world model and
the critic, and trains neither. A whole run is one `hk.scan`. Run it with `python -m examples.haiku_agent`, and
add `--compute bfloat16` for mixed precision.
"""

import argparse
import contextlib

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import optax

import hijax_params.haiku as hph

DISCOUNT, FOLLOWING, EXPLORATION, RESTARTS = 0.8, 0.05, 0.5, 0.2


def environment(position, action):
    """The next position and the reward."""
    position = jnp.clip(position + 0.4 * action, -2, 2)
    return position, -jnp.linalg.norm(position, axis=-1)


def network(outputs):
    return hk.nets.MLP([32, outputs], activation=jnp.tanh)


class WorldModel(hk.Module):
    def __init__(self):
        super().__init__()
        self.net = network(3)

    def __call__(self, position, action):
        output = self.net(jnp.concatenate([position, action], -1))
        return position + output[:, :2], output[:, 2]

    def train(self, position, action, following, reward):
        def loss():
            predicted, predicted_reward = self(position, action)
            return jnp.mean((predicted - following) ** 2) + jnp.mean((predicted_reward - reward) ** 2)

        return hph.train(optax.adam(1e-2), loss, where=self)


class Critic(hk.Module):
    def __init__(self, name):
        super().__init__(name)
        self.net = network(1)

    def __call__(self, position):
        return self.net(position)[:, 0]

    def train(self, target, position, following, reward):
        def loss():
            return jnp.mean((self(position) - reward - DISCOUNT * target(following)) ** 2)

        return hph.train(optax.sgd(2e-2, momentum=0.9), loss, where=self)


class Actor(hk.Module):
    def __init__(self):
        super().__init__()
        self.net = network(2)

    def __call__(self, position):
        return jnp.tanh(self.net(position) + EXPLORATION * jax.random.normal(hk.next_rng_key(), position.shape))

    def train(self, world, critic, position):
        def loss():
            imagined, reward = world(position, self(position))
            return -jnp.mean(reward + DISCOUNT * critic(imagined))

        return hph.train(optax.rmsprop(1e-3), loss, where=self)


def live(position, steps):
    """Act and learn for some steps. Returns the mean reward and the three losses of each."""
    world, actor, critic, target = WorldModel(), Actor(), Critic("critic"), Critic("target")
    if hk.running_init():
        critic(position), target(position)
        hph.set_params(target, hph.get_params(critic), during_init=True)

    def step(position, _):
        action = actor(position)
        following, reward = environment(position, action)
        losses = (
            world.train(position, action, following, reward),
            critic.train(target, position, following, reward),
            actor.train(world, critic, position),
        )
        hph.set_params(target, optax.incremental_update(hph.get_params(critic), hph.get_params(target), FOLLOWING))
        restarts = jax.random.bernoulli(hk.next_rng_key(), RESTARTS, (len(position), 1))
        position = jnp.where(restarts, jax.random.normal(hk.next_rng_key(), position.shape), following)
        return position, (reward.mean(), losses)

    return hk.scan(step, position, None, length=steps)[1]


agent = hph.transform_with_state(live)


def main(steps=600, compute="float32"):
    """Return the mean reward at the start and at the end, and the learnt params and the state."""
    start_key, init_key, run_key = jax.random.split(jax.random.key(0), 3)
    position = jax.random.normal(start_key, (64, 2))
    policy = jmp.get_policy(f"params=float32,compute={compute},output=float32")
    with contextlib.ExitStack() as stack:
        for module in (WorldModel, Actor, Critic):
            stack.enter_context(hk.mixed_precision.push_policy(module, policy))
        # New functions, because jit would reuse a trace that was made under another policy.
        params, state = jax.jit(lambda: agent.init(init_key, position, 1))()
        (rewards, _), state = jax.jit(lambda *both: agent.apply(*both, run_key, position, steps))(params, state)
    params, state = hph.take_params(params, state)
    before, after = rewards[:20].mean(), rewards[-20:].mean()
    print(f"mean reward {before:.2f} -> {after:.2f}")
    return before, after, (params, state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compute", default="float32", choices=["float32", "bfloat16"], help="the dtype of the layers")
    main(compute=parser.parse_args().compute)
