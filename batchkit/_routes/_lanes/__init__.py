"""The route for ``Streams``. Start at ``_route.py``."""
