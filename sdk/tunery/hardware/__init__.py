"""Detects what this machine can run: its CPU's features, its cores and its GPU."""
