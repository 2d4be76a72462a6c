from mxnet import autograd, nd

from . import LEARNING_RATE


class Model:
    def __init__(self, past: int, future: int) -> None:
        self.weights = nd.zeros((past, future))
        self.weights.attach_grad()

    def step(self, past: nd.NDArray, future: nd.NDArray) -> nd.NDArray:
        with autograd.record():
            losses = (nd.dot(past, self.weights) - future).abs().mean(axis=1)
            loss = losses.mean()
        loss.backward()
        self.weights -= LEARNING_RATE * self.weights.grad
        return losses
