import numpy as np

from . import LEARNING_RATE


class Model:
    def __init__(self, past: int, future: int) -> None:
        self.weights = np.zeros((past, future), np.float32)

    def step(self, past: np.ndarray, future: np.ndarray) -> np.ndarray:
        errors = past @ self.weights - future
        self.weights -= LEARNING_RATE * past.T @ np.sign(errors) / errors.size
        return np.abs(errors).mean(axis=1)
