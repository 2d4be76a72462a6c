"""Takes away what `pytest --without` names. Each Python that the tests start runs this first."""

import os
import sys
from pathlib import Path

_absent = os.environ.get("BATCHKIT_TESTS_WITHOUT", "").split(",")

if "memfd" in _absent:
    vars(os).pop("memfd_create", None)
if "kernels" in _absent:
    for _source in Path(__file__).parents[2].glob("batchkit/*/*.pyx"):
        sys.modules[f"batchkit.{_source.parent.name}.{_source.stem}"] = None
