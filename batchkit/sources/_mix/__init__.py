"""Sources in set proportions."""
