"""The compiled readers of cells and parts, against their twins."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchkit.sources import _parts
from batchkit.sources._tables import _arrow_values, _cells

from .test_table_batches import draw_type, shown

kernel = pytest.importorskip("batchkit.sources._tables._cells_kernel")
