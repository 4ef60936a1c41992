"""Rewrites operators into the few forms that later passes know."""
