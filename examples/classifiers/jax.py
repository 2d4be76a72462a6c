import jax
import numpy as np
from jax.example_libraries.optimizers import adam

from . import LEARNING_RATE, WIDTHS

_start, _update, _weights = adam(LEARNING_RATE)


@jax.jit
def _log_probabilities(weights: list, images: jax.Array) -> jax.Array:
    *convolutions, (matrix, last_bias) = weights
    for kernel, bias in convolutions:
        images = jax.nn.relu(jax.lax.conv(images, kernel, (2, 2), "VALID") + bias[:, None, None])
    return jax.nn.log_softmax(images.mean(axis=(2, 3)) @ matrix.T + last_bias)


@jax.jit
def _step(count: int, state: object, images: jax.Array, targets: jax.Array) -> tuple:
    def cross_entropy(weights: list) -> jax.Array:
        return -(targets * _log_probabilities(weights, images)).sum(axis=1).mean()

    loss, gradients = jax.value_and_grad(cross_entropy)(_weights(state))
    return loss, _update(count, gradients, state)


class Classifier:
    def __init__(self, classes: int) -> None:
        rng = np.random.default_rng(0)
        shapes = [(after, before, 3, 3) for before, after in zip((3, *WIDTHS), WIDTHS)]
        weights = [
            (
                rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f4"),
                np.zeros(shape[0], "f4"),
            )
            for shape in [*shapes, (classes, WIDTHS[-1])]
        ]
        self.count, self.state = 0, _start(weights)

    def step(self, images: jax.Array, targets: jax.Array) -> float:
        loss, self.state = _step(self.count, self.state, images, targets)
        self.count += 1
        return float(loss)

    def log_probabilities(self, images: jax.Array) -> np.ndarray:
        return np.asarray(_log_probabilities(_weights(self.state), images))
