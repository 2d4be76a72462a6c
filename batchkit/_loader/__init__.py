"""``Loader``: ties the plan, the workers and the backend together."""
