import tensorflow as tf

from . import LEARNING_RATE


class Model:
    def __init__(self, past: int, future: int) -> None:
        self.weights = tf.Variable(tf.zeros((past, future)))

    @tf.function
    def step(self, past: tf.Tensor, future: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.reduce_mean(tf.abs(past @ self.weights - future), axis=1)
            loss = tf.reduce_mean(losses)
        self.weights.assign_sub(LEARNING_RATE * tape.gradient(loss, self.weights))
        return losses
