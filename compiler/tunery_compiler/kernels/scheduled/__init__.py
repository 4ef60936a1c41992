"""Kernels that are TVM schedules: those of GPUs, of MetaSchedule and of plug-ins."""
