import numpy as np
import torch
from torch import nn

from . import LEARNING_RATE, WIDTHS


class Classifier:
    def __init__(self, classes: int) -> None:
        torch.manual_seed(0)
        self.network = nn.Sequential()
        for before, after in zip((3, *WIDTHS), WIDTHS):
            self.network.extend([nn.Conv2d(before, after, 3, stride=2), nn.ReLU()])
        self.network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], classes)])
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE)

    def step(self, images: torch.Tensor, targets: torch.Tensor) -> float:
        loss = nn.functional.cross_entropy(self.network(images), targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def log_probabilities(self, images: torch.Tensor) -> np.ndarray:
        with torch.no_grad():
            return self.network(images).log_softmax(dim=1).numpy()
