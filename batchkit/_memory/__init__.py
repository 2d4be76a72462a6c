"""The memory that batches are written to, and the leases that decide when it is reused."""
