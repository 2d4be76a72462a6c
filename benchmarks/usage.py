"""What this process and all its descendants use."""

import psutil


class Tree:
    def __init__(self) -> None:
        root = psutil.Process()
        self.processes = [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        # With the times of reaped children, so that a worker that has ended still counts.
        return sum(sum(process.cpu_times()[:4]) for process in self._running())

    def megabytes(self) -> float:
        """PSS, which counts a shared page once. Systems without it give private memory."""
        infos = [process.memory_full_info() for process in self._running()]
        return sum(getattr(info, "pss", info.uss) for info in infos) / 1e6

    def descriptors(self) -> int:
        return sum(process.num_fds() for process in self._running())

    def _running(self) -> list[psutil.Process]:
        return [p for p in self.processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
