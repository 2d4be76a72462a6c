"""Training steps."""

import collections
from collections.abc import Callable
from typing import Any

from ._timing import Setting

Step = Callable[[Any], object]


def small_model(setting: Setting) -> Step:
    """Its step is bound by launching kernels, so that any other Python slows it."""
    import torch
    from torch import nn

    layers = [layer for _ in range(4) for layer in (nn.Linear(39, 39), nn.ReLU())]
    model = nn.Sequential(*layers).to(setting.device)
    return _training(model, lambda batch: model(torch.stack([*batch.values()], 1).float()).mean())


def resnet18(setting: Setting) -> Step:
    import torch
    from torch import nn

    def normed(inputs: int, outputs: int, side: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    class Residual(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.first, self.second = (
                normed(inputs, outputs, 3, stride),
                normed(outputs, outputs, 3, 1),
            )
            self.around = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

        def forward(self, x: Any) -> Any:
            return (self.second(self.first(x).relu_()) + self.around(x)).relu_()

    torch.backends.cudnn.benchmark = True
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        *(normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    ).to(setting.device, memory_format=torch.channels_last)

    def loss(batch: Any) -> Any:
        on_gpu = setting.device == "cuda"
        pictures = batch["data"].permute(0, 3, 1, 2).to(torch.bfloat16 if on_gpu else torch.float32)
        with torch.autocast(setting.device, torch.bfloat16, enabled=on_gpu):
            return nn.functional.cross_entropy(model(pictures / 255), batch["label"])

    return _training(model, loss)


def _training(model: Any, loss: Callable[[Any], Any]) -> Step:
    import torch

    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)

    def step(batch: Any) -> None:
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def jax_sums(setting: Setting) -> Step:
    """Reads every field, and keeps at most two results under way."""
    import jax

    total = jax.jit(lambda batch: sum(field.astype("f4").mean() for field in batch.values()))
    results: collections.deque[Any] = collections.deque()

    def step(batch: Any) -> None:
        results.append(total(batch))
        if len(results) > 2:
            results.popleft().block_until_ready()

    return step
