"""Copies what the model computes in one step, through hooks that last only for that step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray


class Capture:
    """Keeps the first forward pass: later ones are a subclass's extras or a recomputation."""

    def __init__(self, generates: bool, label_names: Sequence[str]) -> None:
        self.generates = generates
        self._label_names = label_names
        self.in_compute_loss = False
        self.seen = False
        self.loss: Any = None
        self.logits: Any = None
        self.embeddings: Any = None
        self._open = False

    @contextlib.contextmanager
    def watching(self, model: Any, module: Any) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(self._begin, with_kwargs=True))
            if module is not None:
                hooks.enter_context(module.register_forward_hook(self._embed))
            hooks.enter_context(model.register_forward_hook(self._end, with_kwargs=True))
            yield

    def _begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        # generate() calls the model once a token, and never with labels.
        whole = not self.generates or self.in_compute_loss or "labels" in kwargs
        self._open = whole and not self.seen

    def _embed(self, module: Any, args: Any, output: Any) -> None:
        if self._open and self.embeddings is None:
            self.embeddings = snapshot(_first_tensor(output))

    def _end(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if self._open:
            self._open, self.seen = False, True
            labelled = any(kwargs.get(name) is not None for name in self._label_names)
            self.logits = snapshot(_logits(output, labelled))


def _first_tensor(output: Any) -> Any:
    """The first that is not a scalar, as a loss is."""
    import torch

    if torch.is_tensor(output):
        return output if output.ndim else None
    parts = list(output.values()) if isinstance(output, Mapping) else output
    if not isinstance(parts, (list, tuple)):
        return None
    return next((found for found in map(_first_tensor, parts) if found is not None), None)


def _logits(output: Any, labelled: bool) -> Any:
    import torch

    if labelled and isinstance(output, (list, tuple)) and len(output) > 1:
        # A loss may be a vector: under DataParallel, it has an entry for each GPU.
        output = output[1:] if getattr(output[0], "ndim", None) == 1 else output
    if not isinstance(output, Mapping):
        return _first_tensor(output)
    if "logits" not in output and "start_logits" in output and "end_logits" in output:
        return torch.stack([output["start_logits"].detach(), output["end_logits"].detach()], -1)
    return output.get("logits")


def snapshot(value: Any) -> Any:
    """A copy, since later layers may write in place; on the device, so that nothing waits yet."""
    import torch

    return value.detach().clone() if torch.is_tensor(value) else None


def to_numpy(tensor: Any) -> NDArray[Any] | None:
    if tensor is None:
        return None
    tensor = tensor.cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()  # numpy has no bfloat16.
    array: NDArray[Any] = tensor.numpy()
    return array
