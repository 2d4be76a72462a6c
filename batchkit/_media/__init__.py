"""What the ``Decode`` of pictures, of sound and of video share: from a field to its file."""

# The modules that other packages may import.
_OFFERS = "_containers _decoder _file _start"
