"""Detects this machine's GPU."""
