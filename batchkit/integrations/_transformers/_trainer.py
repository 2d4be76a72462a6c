"""``track_rows``: wraps the methods of one Trainer that loaders and batches pass through."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from batchkit._core._errors import BackendError, CollateError, SourceError, name_rows, name_type

from ._capture import Capture, snapshot, to_numpy
from ._hooks import check_hooks, check_trainer, reroute
from ._loader import KEY, Rows, carry_rows, for_user, refuse_stream
from ._record import Phase, Record

# Each method of Trainer that is wrapped, and the leading parameters that are relied on.
_HOOKS = {
    "train": (),
    "get_train_dataloader": (),
    "get_eval_dataloader": (),
    "training_step": ("model", "inputs"),
    "evaluation_loop": ("dataloader", "description"),
    "prediction_step": ("model", "inputs"),
    "compute_loss": ("model", "inputs"),
    "save_model": (),
}


def track_rows(trainer: Any, callback: Callable[[Record], object], embeddings: Any = None) -> None:
    """Call ``callback`` with a ``Record`` for each micro-batch that ``trainer`` runs from now on.

    ``embeddings`` is a module of the model, or its name in ``model.named_modules()``. If the
    callback has a ``flush()``, that is called before the model is saved and when training, an
    evaluation or a prediction ends.

    The classes of the Trainer and of its ``callback_handler`` become subclasses of what they were.
    Loaders that you get from the Trainer yourself make no records.

    - If a step calls the model or the module several times, the first call counts. With
      ``predict_with_generate``, the pass with labels counts.
    - A subclass must call ``model(...)`` and not ``model.forward(...)``, or ``logits`` is None. An
      ``evaluate`` or ``predict`` of its own makes records only through ``evaluation_loop``.
    - ``dispatch_batches`` is refused, and so is ``embeddings`` with ``torch_compile`` or with
      several GPUs in one process.
    - Filler is found for the samplers of transformers and accelerate, and for torch's
      ``DistributedSampler``. Repeats that a sampler of your own adds count as valid.
    - With ``group_by_length`` and several processes, the Trainer itself can repeat some rows and
      miss others after the first epoch. The records show the rows that were really used.
    """
    check_trainer(trainer, "track_rows")
    if not callable(callback) or isinstance(callback, type):
        raise TypeError(
            f"track_rows cannot pass records to its callback, {callback!r:.80}.\n"
            "Pass a function of one record, such as records.append or ToParquet(folder)."
        )
    if hasattr(trainer, "_batchkit_tracker"):
        raise ValueError(
            "track_rows was already called on this Trainer.\n"
            "Call it once, with a callback that passes each record on to the others."
        )
    check_hooks(trainer, _HOOKS, "track_rows")
    check_hooks(trainer, {"call_event": ()}, "track_rows", of="callback_handler")
    _refuse_streams(trainer)
    tracker = _RowTracker(callback, _name(trainer, embeddings))
    reroute(trainer.callback_handler, ["call_event"], "_batchkit_tracker", tracker)
    reroute(trainer, _HOOKS, "_batchkit_tracker", tracker)


def _refuse_streams(trainer: Any) -> None:
    refuse_stream(trainer.train_dataset, "train_dataset")
    given = trainer.eval_dataset
    for dataset in given.values() if isinstance(given, dict) else [given]:
        refuse_stream(dataset, "eval_dataset")


def _name(trainer: Any, embeddings: Any) -> str | None:
    """A name outlasts the module, which ``model_init`` replaces at each ``train()``."""
    if embeddings is None:
        return None
    if trainer.args.n_gpu > 1 or trainer.args.torch_compile:
        raise ValueError(
            "track_rows cannot read embeddings inside a model that is compiled or that "
            "DataParallel replicates.\nLeave embeddings out, or turn torch_compile off and start "
            "one process a GPU with torchrun."
        )
    modules = dict(trainer.model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if module is embeddings or name == embeddings:
            return str(name)
    given = repr(embeddings) if isinstance(embeddings, str) else f"a {name_type(type(embeddings))}"
    near = [name for name in modules if name and name.count(".") < 2][:16]
    raise ValueError(
        f"embeddings is {given}, which is no module of trainer.model.\n"
        f"Take one from trainer.model.named_modules(), such as {', '.join(map(repr, near))}."
    )


class _RowTracker:
    """Each public method runs in place of the Trainer's, which it gets as ``call``."""

    def __init__(self, callback: Any, embeddings: str | None) -> None:
        self._callback = callback
        self._embeddings = embeddings
        self._loop: tuple[Phase, str] | None = None
        self._capture: Capture | None = None
        self._records = 0
        self._evaluated: list[tuple[Any, Any]] = []  # Each loader that is kept, and its dataset.

    @property
    def is_training(self) -> bool:
        return self._loop == ("train", "train")

    def train(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._inside(("train", "train")):
            return call(*args, **kwargs)

    def get_train_dataloader(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        loader = call(*args, **kwargs)
        return carry_rows(loader, "train_dataset") if self.is_training else for_user(loader)

    def get_eval_dataloader(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        loader = call(*args, **kwargs)
        if trainer.args.dataloader_persistent_workers:
            self._check_kept(trainer, loader, args[0] if args else kwargs.get("eval_dataset"))
        return for_user(loader)

    def _check_kept(self, trainer: Any, loader: Any, given: Any) -> None:
        dataset = trainer.eval_dataset if given is None or isinstance(given, str) else given
        first = [rows for kept, rows in self._evaluated if kept is loader]
        if not first:
            self._evaluated.append((loader, dataset))
        elif first[0] is not dataset:
            raise SourceError(
                "with dataloader_persistent_workers, the Trainer would evaluate its first dataset "
                "again in place of this one.\nUse predict, or turn that option off."
            )

    def call_event(self, handler: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's callbacks are handed its loaders, and may run the model on them."""
        for name in ("train_dataloader", "eval_dataloader"):
            setattr(handler, name, for_user(getattr(handler, name, None)))
        with self._inside(None):
            return call(*args, **kwargs)

    def evaluation_loop(
        self,
        trainer: Any,
        call: Any,
        /,
        dataloader: Any,
        description: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        phase: Phase = "predict" if description == "Prediction" else "eval"
        split = args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", "eval")
        dataloader = carry_rows(dataloader, f"the dataset {split!r}")
        before = self._records
        with self._inside((phase, split)):
            output = call(dataloader, description, *args, **kwargs)
        if self._records == before and len(dataloader):
            raise BackendError(
                f"track_rows saw no batch of the dataset {split!r}: evaluation_loop of "
                f"{name_type(type(trainer))} does not call self.prediction_step.\n"
                "Pass each batch through that method."
            )
        return output

    def training_step(
        self, trainer: Any, call: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = functools.partial(call, model, inputs, *args, **kwargs)
        if self._loop is None or self._capture is not None:
            return run()
        return self._run_step(trainer, self._loop, run, model, inputs)

    def prediction_step(
        self, trainer: Any, call: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = functools.partial(call, model, inputs, *args, **kwargs)
        if self._loop is None or self._loop[0] == "train" or self._capture is not None:
            return run()
        return self._run_step(trainer, self._loop, run, model, inputs)

    def compute_loss(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if capture is None:
            return call(*args, **kwargs)
        capture.in_compute_loss = True
        result = call(*args, **kwargs)
        capture.in_compute_loss = False
        if capture.loss is None:
            capture.loss = snapshot(_loss_in(result))
        return result

    def save_model(self, trainer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._flush()  # A resumed run does not give the records before its checkpoint again.
        return call(*args, **kwargs)

    def _flush(self) -> None:
        flush = getattr(self._callback, "flush", None)
        if callable(flush):
            flush()

    @contextlib.contextmanager
    def _inside(self, loop: tuple[Phase, str] | None) -> Iterator[None]:
        outer = self._loop, self._capture
        self._loop, self._capture = loop, None
        try:
            yield
        finally:
            self._loop, self._capture = outer
            if loop is not None:
                self._flush()

    def _run_step(
        self, trainer: Any, loop: tuple[Phase, str], run: Callable[[], Any], model: Any, inputs: Any
    ) -> Any:
        phase, split = loop
        rows = inputs.pop(KEY, None) if isinstance(inputs, MutableMapping) else None
        if not isinstance(rows, Rows):
            raise BackendError(
                f"a batch of the dataset {split!r} came without its row numbers: "
                f"{name_type(type(trainer))} replaced or reused it after the loader.\n"
                f"Pass each batch on once, with its key {KEY!r}."
            )
        names = trainer.label_names
        labels = snapshot(inputs.get(names[0] if len(names) == 1 else "labels"))
        name = self._embeddings
        module = None if name is None else trainer.model.get_submodule(name)
        generates = phase != "train" and getattr(trainer.args, "predict_with_generate", False)
        capture = self._capture = Capture(generates, names)
        try:
            with capture.watching(model, module):
                result = run()
        finally:
            self._capture = None
        if name is not None and capture.embeddings is None and (capture.seen or not generates):
            raise ValueError(
                f"the module {name!r} gave no tensor for {name_rows(rows.indices)}.\n"
                "As embeddings, name one that the model calls in each forward pass."
            )
        # What training_step returns is already divided for accumulation.
        loss = _loss_in(result) if capture.loss is None else capture.loss
        self._records += 1
        self._callback(
            Record(
                phase=phase,
                split=split,
                step=trainer.state.global_step,
                rank=trainer.args.process_index,
                indices=rows.indices,
                valid=rows.valid,
                loss=None if loss is None else loss.mean().item(),
                logits=_by_row(capture.logits, rows, "the logits"),
                labels=_by_row(labels, rows, "the labels"),
                embeddings=_by_row(capture.embeddings, rows, f"the embeddings from {name!r}"),
            )
        )
        return result


def _loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result


def _by_row(tensor: Any, rows: Rows, what: str) -> Any:
    if tensor is not None and tensor.shape[:1] != rows.indices.shape:
        raise CollateError(
            f"{what} have shape {tuple(tensor.shape)} for {name_rows(rows.indices)}, so "
            "track_rows cannot match them to rows.\n"
            "Use a data collator, and a module for embeddings, that keep one entry a row on the "
            "first axis."
        )
    return to_numpy(tensor)
