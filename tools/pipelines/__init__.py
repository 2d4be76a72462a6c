"""Random pipelines for tools/against_release.py, built from the released public interface alone.

A pipeline is a dict of plain JSON, in which every key may be left out. `choose` draws one, `build`
makes its loader, and `python -m pipelines` runs those that it is sent.
"""
