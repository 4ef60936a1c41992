"""Runs a built artifact as its user will, and compares it with a reference."""
