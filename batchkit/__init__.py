"""Turn samples into batches for any framework."""
