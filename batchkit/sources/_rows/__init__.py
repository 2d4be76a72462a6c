"""Making samples: reading rows and running transforms on them."""
