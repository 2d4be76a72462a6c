"""Rows that are computed once. docs/formats.md describes their folder."""
