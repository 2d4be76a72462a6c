"""Neighbours fetched ahead of training, for retrieval-augmented models."""
