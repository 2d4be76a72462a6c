"""``Loader``: ties the route, the workers and the backend together."""

# The modules that other packages may import.
_OFFERS = "_consumer _handle _loader _pass"
