"""Sources that can only be read from start to end."""
