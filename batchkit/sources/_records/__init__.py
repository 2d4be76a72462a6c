"""Files whose rows are runs of bytes, one after another."""
