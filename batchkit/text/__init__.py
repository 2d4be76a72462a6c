"""Text as ids, and the way back to its words."""
