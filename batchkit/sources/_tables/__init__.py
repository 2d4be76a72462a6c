"""Columns in memory, and Parquet and Arrow files."""
