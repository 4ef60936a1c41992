"""The record store, and what its records say about one model."""
