"""Generated cases, each against plain code that does the same work.

Each module without an underscore is a family, and has a function `cases()`. The plain side of a
loader is numpy, pyarrow or msgspec by hand, a whole batch in one call, inside torch's DataLoader
with the same number of workers.
"""

FAMILIES = ("reading", "moments", "many", "tokens", "values", "integrations")
