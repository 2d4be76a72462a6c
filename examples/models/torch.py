import torch

from . import LEARNING_RATE


class Model:
    def __init__(self, past: int, future: int) -> None:
        self.weights = torch.zeros(past, future, requires_grad=True)

    def step(self, past: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        losses = (past @ self.weights - future).abs().mean(dim=1)
        (gradient,) = torch.autograd.grad(losses.mean(), self.weights)
        with torch.no_grad():
            self.weights -= LEARNING_RATE * gradient
        return losses.detach()
