"""Each file is one part of the report, printed by its `run(report, options)`."""

from dataclasses import dataclass

from ..race import Pace
from ..workloads import Workload


@dataclass(frozen=True)
class Options:
    workloads: tuple[Workload, ...]
    quick: bool

    @property
    def pace(self) -> Pace:
        return Pace(rounds=3, seconds=0.1) if self.quick else Pace()
