"""Runs code on what is not this machine's CPU: its GPU, or the devices behind a tracker."""
