"""Finds each workload's fastest kernel, by measuring."""
