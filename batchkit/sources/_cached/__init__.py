"""Rows that are computed once. docs/contributing/formats.md describes their folder."""
