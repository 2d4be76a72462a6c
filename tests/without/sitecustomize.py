"""For `pytest --without memfd`. Each Python that the tests start runs this first."""

import os

vars(os).pop("memfd_create", None)
