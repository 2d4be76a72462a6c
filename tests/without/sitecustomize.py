"""Takes away what `pytest --without` names. Each Python that the tests start runs this first."""

import os
import sys
from pathlib import Path

_absent = os.environ.get("BATCHKIT_TESTS_WITHOUT", "").split(",")

if "memfd" in _absent:
    vars(os).pop("memfd_create", None)
if "kernels" in _absent:
    _root = Path(__file__).parents[2]
    for _source in _root.glob("batchkit/**/*.pyx"):
        sys.modules[".".join(_source.relative_to(_root).with_suffix("").parts)] = None
