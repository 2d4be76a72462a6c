"""The engine behind ``bk.integrations.ray.Actors``."""
