"""Which rows form which step."""
