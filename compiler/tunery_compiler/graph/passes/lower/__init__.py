"""Turns heavy operators into kernel nodes."""
