"""``as_dataloader``."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from batchkit._core._errors import require
from batchkit._core._versions import check_version
from batchkit._loader._handle import Handle
from batchkit._loader._loader import Loader
from batchkit.backends._torch import TorchBatcher
from batchkit.integrations._loaders import handle_of

from ._accelerate import FollowedByAccelerate, extend_gathers

_data: Any = require("torch.utils.data", "batchkit.integrations.torch")


def as_dataloader(loader: Loader) -> Any:
    """A ``torch.utils.data.DataLoader`` that gives ``loader``'s batches as torch tensors.

    The two share their workers, epoch and position. Only the loader's ``shard`` splits the rows:
    neither accelerate nor Lightning splits them again.

    Its ``dataset`` cannot be iterated, because a second ``DataLoader`` over that would lose the
    order, the transform and the shard. With accelerate:

    - ``accumulate`` steps on an epoch's last batch, if the loader has a length.
    - ``gather_for_metrics`` leaves filler out of tensors and lists that have an entry for each row,
      and takes nothing from a rank whose batch is all filler. ``loss.repeat(batch_size)`` is cut to
      the batch's rows. After the loop, select by ``batch.valid`` yourself.
    - ``gather`` and ``gather_for_metrics`` take tensors whose first axes differ between the ranks.
      For this, the first ``prepare`` wraps these two methods of ``Accelerator``.
    - ``split_batches``, ``dispatch_batches`` and ``even_batches`` have no effect.
    """
    return DataLoader(_StandIn(handle_of(loader, "as_dataloader")))


class _StandIn(_data.IterableDataset):  # type: ignore[misc]
    """Stands for the loader's source. Libraries put no sampler over an ``IterableDataset``."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._loader: Loader = handle.loader
        # A table's own length and subscript are those of its columns.
        self._rows = handle.loader.dataset if handle.source is None else handle.source

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        return (self._loader.dataset if isinstance(row, str) else self._rows)[row]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader.dataset, name)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "another DataLoader was built over the dataset of as_dataloader(loader), and would "
            "lose the loader's order, transform and shard.\nIterate the one that as_dataloader "
            "gave. With accelerate, use accelerator.prepare, and load_state in place of "
            "skip_first_batches. To read single samples, use loader.dataset."
        )


class DataLoader(_data.DataLoader):  # type: ignore[misc]
    """What ``as_dataloader`` gives."""

    # With this, accelerate's save_state and load_state include the position.
    use_stateful_dataloader = True

    # To predict, Lightning makes a DataLoader again from its attributes. The source has them all.
    def __init__(self, dataset: _StandIn, **_: Any) -> None:
        super().__init__(dataset)
        loader = dataset._loader
        self._loader: Loader = loader
        settings = dataset._handle.settings
        workers = 0 if settings.num_workers == "auto" else settings.num_workers
        # torch refuses to set these once it is initialised.
        self.__dict__.update(
            batch_size=settings.batch_size if settings.batch_sampler is None else None,
            drop_last=settings.drop_last,
            sampler=loader.sampler,
            batch_sampler=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            _accelerated=False,
        )

    def __iter__(self) -> Iterator[Any]:
        handle = Handle(self._loader)
        batcher = handle.batcher(TorchBatcher)
        return FollowedByAccelerate(handle, batcher) if self._accelerated else handle.open(batcher)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks this of what it is to prepare, and on True leaves it as it is."""
        if "accelerate" in sys.modules:
            check_version("accelerate")
            extend_gathers()
            self.__dict__["_accelerated"] = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass
