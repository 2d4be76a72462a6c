import jax
import jax.numpy as jnp

from . import LEARNING_RATE


def _loss(weights: jax.Array, past: jax.Array, future: jax.Array) -> tuple[jax.Array, jax.Array]:
    losses = jnp.abs(past @ weights - future).mean(axis=1)
    return losses.mean(), losses


_gradient = jax.jit(jax.grad(_loss, has_aux=True))


class Model:
    def __init__(self, past: int, future: int) -> None:
        self.weights = jnp.zeros((past, future))

    def step(self, past: jax.Array, future: jax.Array) -> jax.Array:
        gradient, losses = _gradient(self.weights, past, future)
        self.weights -= LEARNING_RATE * gradient
        return losses
