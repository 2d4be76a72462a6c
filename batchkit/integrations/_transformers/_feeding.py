"""``use_loader``: wraps the methods of one Trainer that fetch batches, save and resume."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchkit._loader._handle import Handle
from batchkit._loader._loader import Loader
from batchkit.integrations._loaders import handle_of

from . import _checkpoints
from ._batches import Batches, TrackedBatches
from ._evaluation import Evaluation, loader_in
from ._fitting import Fitting
from ._hooks import check_hooks, check_trainer, reroute
from ._uneven import Inputs, weighed_step

# Each method of Trainer that is wrapped, and the leading parameters that are relied on.
_HOOKS = {
    "train": (),
    "get_train_dataloader": (),
    "get_resumed_dataloader": ("dataloader",),
    "get_batch_samples": ("epoch_iterator",),
    "training_step": ("model", "inputs"),
    "evaluation_loop": ("dataloader",),
    "prediction_step": (),
    "save_model": ("output_dir",),
}


def use_loader(trainer: Any, loader: Loader) -> None:
    """Make ``trainer`` train on the batches of ``loader``, in place of its ``train_dataset``.

    Each checkpoint holds the loader's position, so ``train(resume_from_checkpoint=...)`` goes on
    with the next batch and reads no earlier row. The loader decides the batch size, the order and
    the collation. With several processes, give it ``shard="auto"``.

    The Trainer's own settings for those apply only to evaluation. Whatever a collator adds reaches
    the model. It may read a column that the model does not name, although a sample's keys and
    ``in`` show only the used ones.
    """
    check_trainer(trainer, "use_loader")
    handle_of(loader, "use_loader")
    if trainer.args.auto_find_batch_size:
        raise ValueError(
            "auto_find_batch_size cannot change the batch size of a bk.Loader.\nTurn it off."
        )
    if hasattr(trainer, "_batchkit_feeder"):
        trainer._batchkit_feeder.loader = loader
        return
    check_hooks(trainer, {**_HOOKS, "_set_signature_columns_if_needed": ()}, "use_loader")
    reroute(trainer, _HOOKS, "_batchkit_feeder", _Feeder(loader))


class _Feeder:
    """Each public method runs in place of the Trainer's, which it gets as ``call``."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._resumed = False
        self._fitting: Fitting | None = None  # Only while it trains.
        self._evaluation: Evaluation | None = None
        # At the last fetch of batches: the count of optimizer steps, and the loader's state.
        self._before: tuple[int, dict[str, Any]] | None = None

    def train(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        folder = _checkpoint(trainer, args[0] if args else kwargs.get("resume_from_checkpoint"))
        if folder is not None and not trainer.args.ignore_data_skip:
            _checkpoints.load(folder, self.loader, trainer.args)
            self._resumed = True
        try:
            self._fitting = Fitting(trainer)
            # Once for all epochs, so that persistent workers stay.
            with Handle(self.loader).fitted(self._fitting):
                return call(*args, **kwargs)
        finally:
            self._resumed = False
            self._before = self._fitting = None

    def get_train_dataloader(self, trainer: Any, call: Any, /) -> Batches:
        tracker = getattr(trainer, "_batchkit_tracker", None)
        kind = TrackedBatches if tracker is not None and tracker.is_training else Batches
        return kind(self.loader, self._fitting or Fitting(trainer), resumed=self._resumed)

    def get_resumed_dataloader(
        self, trainer: Any, call: Any, /, dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return dataloader  # The loader is already where the checkpoint left it.

    def get_batch_samples(
        self, trainer: Any, call: Any, /, epoch_iterator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # All batches of a step are fetched first, and a callback may stop the run between them.
        if trainer.args.gradient_accumulation_steps > 1:
            self._before = trainer.state.global_step, self.loader.state_dict()
        filler: list[Inputs] = []

        def uncounted() -> Iterator[Any]:
            for inputs in epoch_iterator:
                if isinstance(inputs, Inputs) and not inputs.weight:
                    inputs.hide_labels()
                    filler.append(inputs)
                yield inputs

        fetched = call(uncounted(), *args, **kwargs)
        for inputs in filler:
            inputs.show_labels()
        return fetched

    def training_step(
        self, trainer: Any, call: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = functools.partial(call, model, inputs, *args, **kwargs)
        if trainer.args.world_size == 1 or not isinstance(inputs, Inputs):
            return step()
        count = args[0] if args else kwargs.get("num_items_in_batch")
        return weighed_step(trainer, step, inputs.weight, counted=count is not None)

    def evaluation_loop(
        self, trainer: Any, call: Any, /, dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        loader = loader_in(dataloader)
        if loader is None:
            return call(dataloader, *args, **kwargs)
        self._evaluation = Evaluation(loader, trainer.accelerator)
        gather, trainer.gather_function = trainer.gather_function, self._evaluation.gather
        try:
            return call(self._evaluation, *args, **kwargs)
        finally:
            self._evaluation, trainer.gather_function = None, gather

    def prediction_step(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if self._evaluation is not None:
            self._evaluation.loss_is_next = result[0] is not None
        return result

    def save_model(
        self, trainer: Any, call: Any, /, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A checkpoint begins with this call, in every process."""
        from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

        step = trainer.state.global_step
        if self._fitting and Path(output_dir or "").name == f"{PREFIX_CHECKPOINT_DIR}-{step}":
            fetched_at, state = self._before or (None, {})
            if fetched_at != step:  # The optimizer has used all the batches that were fetched.
                state = self.loader.state_dict()
            _checkpoints.save(Path(output_dir), state, self.loader, trainer.args)
        return call(output_dir, *args, **kwargs)


def _checkpoint(trainer: Any, given: Any) -> Path | None:
    """The folder to resume from. Where there is none to be found, the Trainer itself says so."""
    from transformers.trainer_utils import get_last_checkpoint

    folder = get_last_checkpoint(trainer.args.output_dir) if given is True else given
    return Path(folder) if folder and Path(folder).is_dir() else None
