"""What every other package stands on: batches, errors, trees, randomness and tensor types."""
