"""Signals in the template and its workers, which outlive whatever the program outlives."""

from __future__ import annotations

import contextlib
import os
import signal

# Asks a worker for its stack. A process that has no handler for it ignores it.
SHOW_STACK = getattr(signal, "SIGURG", 0)


def handled_here() -> list[int]:
    return [number for number in signal.valid_signals() if callable(signal.getsignal(number))]


def sent_to_jobs() -> list[int]:
    """The signals that terminals and schedulers send to a whole process group."""
    return [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1,
            signal.SIGUSR2, signal.SIGXCPU]  # fmt: skip


def follow_program(program: int, handled: list[int]) -> None:
    """Ignore a signal that the program handles, and otherwise end as the program does.

    ``handled`` are the signals that it handled when the template was made. They stay ignored,
    since a handler may remove itself before this process has looked. The program's own handler
    must not run here: it may save a checkpoint, say.
    """
    own = os.getpid()

    def on_signal(number: int, frame: object) -> None:
        # A child of the user's code inherits this handler, and must be able to be ended.
        if os.getpid() != own or not (number in handled or _handles_now(program, number)):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.set_wakeup_fd(-1)
    # A timer's handler stays, since it serves whichever process has set the timer.
    timers = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}
    for number in {*sent_to_jobs(), *handled} - timers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)
            signal.siginterrupt(number, False)
    for number in (signal.SIGCHLD, signal.SIGTSTP, signal.SIGSEGV, signal.SIGBUS):
        if number in handled:
            signal.signal(number, signal.SIG_DFL)
    # Ctrl-C is for the loader's process to deal with.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _handles_now(program: int, number: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{program}/status", "rb") as status:
        masks = [line.split()[1] for line in status if line.startswith((b"SigCgt", b"SigIgn"))]
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return False
