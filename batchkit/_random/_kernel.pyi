import random
from types import ModuleType
from typing import Any

import numpy as np

def derive_key(*parts: int | str) -> int: ...

class Seed: ...

class Generators:
    def __init__(self, module: ModuleType, offset: int) -> None: ...
    def make(self, parts: tuple[int | str, ...]) -> np.random.Generator: ...

class Twisters:
    def __init__(
        self,
        python: random.Random,
        numpy: np.random.RandomState,
        python_at: int,
        numpy_at: int,
        flag: int,
        spare: int,
    ) -> None: ...
    def seed(self, key: int) -> None: ...
    def save(self) -> Any: ...
    def restore(self, saved: Any) -> None: ...
