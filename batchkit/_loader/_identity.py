"""What a state says about its source, and the check that a loader's source is that one."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any, NamedTuple

from batchkit._core._errors import StateError
from batchkit._order._position import Point, count_in, malformed, shown
from batchkit._order._shard import WHOLE, group_size
from batchkit._workers._threads import Threads
from batchkit.sources._epochs import users_epoch
from batchkit.sources._identity._fingerprint import fingerprint
from batchkit.sources._identity._row_probes import Prober, Probes
from batchkit.sources._mix._mixture import FirstPhases
from batchkit.sources._reader import reader_of

from . import _migrations, _mixtures, _state
from ._runner import Runner

# Within a pass, a description serves for a second, or for this many times as long as it took.
_SERVES = 100
_THEN = " then "
_MEND = (
    "Resume on the same rows in the same order: sort a list of files, and restore what the program "
    "has changed, such as labels, before load_state_dict. If each row is still in its place and "
    "only its values or its form differ, set state['source'] = None."
)


def _mend(state: Mapping[str, Any]) -> str:
    of_mix = " If the rows were chosen or made from a Mix, pass it shuffle=False, its default then."
    return _MEND + of_mix * _migrations.is_old(state)


class _Taken(NamedTuple):
    text: str  # The fingerprint.
    unread: list[Any]  # The sources of which it knows only the class.


class _Description(NamedTuple):
    text: str
    epoch: int = 0  # The one that the source was in for the probes.
    probes: Probes | None = None
    changes: tuple[str, ...] = ()  # Those of its mixtures, up to the state's position.

    def written(self) -> str | list[Any]:
        text = _THEN.join([self.text, *self.changes])
        if not self.probes:
            return text
        fields = ([number, path, ",".join(row)] for (number, path), row in self.probes.items())
        return [text, self.epoch, *fields]


def _read(saved: Any, *, has_mixes: bool) -> _Description:
    try:
        text, epoch, *fields = saved if isinstance(saved, (list, tuple)) else (saved, 0)
        text, *changes = str.split(text, _THEN) if has_mixes else [text]
        probes = {(number, path): str.split(row, ",") for number, path, row in fields}
    except (TypeError, ValueError):
        raise malformed("'source' is malformed") from None
    return _Description(text, count_in("source", epoch), probes, tuple(changes))


class Identity:
    def __init__(self, runner: Runner, source: Any) -> None:
        self._runner = runner
        self._source = source
        self._pass: weakref.ref[Any] | None = None
        self._kept: tuple[_Description, int | None, float] | None = None  # The rows; its expiry.
        # Of a loaded state, if some fields differ. The loop may yet set these as it did before.
        self._doubted: _Description | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None, "_kept": None}

    @property
    def rows(self) -> int | None:
        return None if self._runner.settings.is_stream else len(self._source)

    def describe(self, at: Point) -> str | list[Any]:
        """A state's ``source``. Between passes, the program may have changed the data."""
        self._runner.pipeline.claim_mixes()
        if self._doubted is not None and self._runner.tracker.is_loaded(at):
            return self._doubted.written()
        kept, began = self._kept, monotonic()
        in_pass = self._pass and self._pass() is not None and at.step and not at.finished
        is_fresh = kept and (reader_of(self._source).is_fixed or (in_pass and began < kept[2]))
        if kept is None or not is_fresh or kept[1] != self.rows:
            description, ended = self._describe(at), monotonic()
            expiry = ended + max((ended - began) * _SERVES, 1) if in_pass else 0
            kept = self._kept = description, self.rows, expiry
        return kept[0]._replace(changes=self._mixtures_changes(at)).written()

    def _mixtures_changes(self, at: Point) -> tuple[str, ...]:
        runner = self._runner
        if not runner.mixes.change:
            return ()
        row = _mixtures.rows_reached(runner.settings, runner.route, at)
        return tuple(runner.mixes.changes_before(row))

    def load(self, state: Mapping[str, Any]) -> None:
        """Move the loader to a state, unless that is of other data or other settings."""
        runner, doubted = self._runner, None

        def check(own: Mapping[str, Any], at: Point) -> None:
            nonlocal doubted
            saved = own["source"] and _read(own["source"], has_mixes=bool(runner.mixes))
            self._fit_hidden_mixtures(own)
            taken = self._fit_mixtures(own, saved or None, at) if runner.mixes else None
            if own["source"] is None or _migrations.has_former_fingerprint(own, self._source):
                return
            if changes := self._changes(saved or _Description(own["source"]), _mend(own), taken):
                if len(changes) == len(saved.probes or ()):
                    raise _other_rows(changes)
                doubted = saved

        runner.pipeline.claim_mixes()
        former, hidden, shard = runner.mixes.former, runner.mixes.hidden, runner.shard()
        advise = functools.partial(_mixtures.advice_on, runner.settings, runner.route)
        try:
            runner.tracker.load(*_state.read(state, runner.route, shard, self.rows, check, advise))
        except BaseException:
            runner.mixes.set_former(former)
            runner.mixes.set_hidden(hidden)
            raise
        self._doubted, self._pass = doubted, None
        if (runner.mixes.former, runner.mixes.hidden) != (former, hidden):
            self._kept = None
            runner.close()  # Workers that are kept have the mixtures as they were.

    def _fit_hidden_mixtures(self, state: Mapping[str, Any]) -> None:
        """What holds a default Mix may have noted its shuffled rows, so it cannot be reordered."""
        runner, hidden = self._runner, []
        if _migrations.began_earlier(state):
            hidden = runner.mixes.hidden_in(self._source, runner.pipeline.ops)
        if any(mix.recipe.shuffle is None for mix in hidden):
            raise StateError(
                "the state's run began when a Mix did not shuffle by default, and the loader "
                "cannot restore that order inside another dataset or a transform, so rows would "
                "be lost or repeated.\nPass shuffle=False to each Mix there that has no shuffle=."
            )
        runner.mixes.set_hidden(hidden)

    def _fit_mixtures(
        self, state: Mapping[str, Any], saved: _Description | None, at: Point
    ) -> _Taken | None:
        """Put the mixtures in the order that the state has, and see that their changes agree.

        It gives their fingerprint in that order, if it had to take it.
        """
        runner, source = self._runner, self._source
        for former in _migrations.orders_of_mixtures(state):
            runner.mixes.set_former(former)
            taken = None
            if saved is None or _migrations.has_former_fingerprint(state, source):
                break
            if saved.text == (taken := self._take()).text:
                break
        else:
            what = f"source={shown(state['source'])}, which this loader lacks"
            raise self._other_mix(state, at, what)
        if saved is not None and saved.changes != (own := self._mixtures_changes(at)):
            saved_rows, rows = ([text.split(":")[0] for text in x] for x in (saved.changes, own))
            what = f"the changes at rows [{', '.join(saved_rows)}]"
            if saved_rows != rows:
                raise self._other_mix(
                    state, at, f"{what} of its Mix, and not at [{', '.join(rows)}]"
                )
            raise self._other_mix(state, at, f"other arguments for {what} of its Mix")
        if problem := _mixtures.untimely_change(runner.settings, runner.mixes):
            raise StateError(problem)
        return taken

    def _other_mix(self, state: Mapping[str, Any], at: Point, what: str) -> StateError:
        settings, route, mend = self._runner.settings, self._runner.route, _mend(state)
        former = _migrations.began_earlier(state)
        advice = _mixtures.advice(settings, route, at, route.length, former=former)
        return StateError(
            f"the state was saved with {what}, so rows would be lost or repeated.\n{advice}{mend}"
        )

    def begin(self, reader: object, at: Point) -> None:
        """A pass is about to read from ``at`` on."""
        if self._doubted is not None and self._runner.tracker.is_loaded(at):
            if changes := self._changes(self._doubted):
                raise _other_rows(changes)
            self._doubted = None
        self._pass = weakref.ref(reader)
        if not reader_of(self._source).is_fixed:
            self._kept = None

    def _take(self) -> _Taken:
        survey = FirstPhases()
        return _Taken(fingerprint(self._source, survey), survey.unread)

    def _describe(self, at: Point) -> _Description:
        runner, (text, unread) = self._runner, self._take()
        if not unread or not self._needs_probes(at):
            return _Description(text)
        epoch = users_epoch(runner.dataset)
        epoch = runner.route.told_at(at) if epoch is None else epoch
        with self._reading(epoch):
            return _Description(text, epoch, self._prober(unread).take())

    def _needs_probes(self, at: Point) -> bool:
        runner = self._runner
        route = runner.route
        if runner.settings.is_stream:
            return False
        # Each rank may have data of its own, while a checkpoint keeps only one rank's state.
        if runner.settings.shard in (False, WHOLE) and group_size() > 1:
            return False
        # Between epochs no row can be lost, and the loop may be about to change them.
        rotates = reader_of(route.source).rotates
        return bool(route.per_epoch or rotates or (at.step and not at.finished))

    def _changes(
        self, saved: _Description, mend: str = _MEND, taken: _Taken | None = None
    ) -> dict[tuple[int, str], int]:
        own, unread = taken or self._take()
        if saved.text != own:
            raise StateError(
                f"the state was saved with source={shown(saved.text)}, but this loader has "
                f"source={own!r}, so rows would be lost or repeated.\n{mend}"
            )
        if not saved.probes:
            return {}
        with self._reading(saved.epoch):
            return self._prober(unread).changes(saved.probes)

    @contextlib.contextmanager
    def _reading(self, epoch: int) -> Iterator[None]:
        runner = self._runner
        with runner.engine.paused(), runner.keeping_epoch():
            if users_epoch(runner.dataset) != epoch:
                runner.pipeline.enter_epoch(epoch)
            yield

    def _prober(self, unread: list[Any]) -> Prober:
        return Prober(unread, restores=not isinstance(self._runner.settings.pool, Threads))


def _other_rows(changes: dict[tuple[int, str], int]) -> StateError:
    (_, path), row = next(iter(changes.items()))
    what = f"field {path!r} in row {row}" if path else f"row {row}"
    return StateError(
        f"{what} of the dataset is not what it was when the state was saved, so rows would be lost "
        f"or repeated.\n{_MEND}"
    )
