"""Loads an artifact and runs it, without the compiler."""
