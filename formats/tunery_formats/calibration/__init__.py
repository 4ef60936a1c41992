"""Calibration data: sets of real inputs, one in each .npz file."""
