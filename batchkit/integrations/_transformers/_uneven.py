"""Training steps in which the processes have unequal numbers of rows, or one has only filler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


class FillerInputs(dict[str, Any]):
    """A batch with no real row. It must be run, since the other processes wait for gradients."""

    _labels: dict[str, Any]

    def hide_labels(self) -> None:
        """The Trainer divides the loss by the count of all processes' labels that are not -100."""
        import torch

        names = [name for name in ("labels", "shift_labels") if torch.is_tensor(self.get(name))]
        self._labels = {name: self[name] for name in names}
        for name in names:
            self[name] = torch.full_like(self[name], -100, dtype=torch.int64)

    def show_labels(self) -> None:
        """A mean over no labels would be NaN."""
        self.update(self._labels)


@contextlib.contextmanager
def uneven_step(accelerator: Any, *, filler: bool) -> Iterator[None]:
    """Inside ``with``, ``gather`` takes any numbers of rows, and filler has no gradient."""
    backward = accelerator.backward
    methods: dict[str, Any] = {"gather": functools.partial(_gather, accelerator.gather)}
    if filler:
        methods["backward"] = lambda loss, **options: backward(loss * 0, **options)
    own = vars(accelerator)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            own.pop(name, None)
        own.update(before)


def _gather(gather: Any, tensor: Any) -> Any:
    import torch
    from accelerate.utils import recursively_apply

    def rows(part: Any) -> Any:
        if not part.ndim:
            return gather(part)
        counts = gather(torch.tensor([len(part)], device=part.device)).tolist()
        most = max(counts)
        whole = gather(torch.cat([part, part.new_zeros(most - len(part), *part.shape[1:])]))
        return torch.cat([whole[at * most : at * most + n] for at, n in enumerate(counts)])

    return recursively_apply(rows, tensor, error_on_other_type=True)
