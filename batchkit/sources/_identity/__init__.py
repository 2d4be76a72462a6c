"""Telling one source from another, so that a state is not applied to other rows."""
