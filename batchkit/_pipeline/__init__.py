"""Running one task: reading its rows, the transforms, and then collating or packing."""
