"""Takes away what `pytest --without` names. Each Python that the tests start runs this first."""

import os
import sys

_absent = os.environ.get("BATCHKIT_TESTS_WITHOUT", "").split(",")

if "memfd" in _absent:
    vars(os).pop("memfd_create", None)
if "kernels" in _absent:
    for _package in ("_collate", "_memory", "ops", "timeseries"):
        sys.modules[f"batchkit.{_package}._kernel"] = None
