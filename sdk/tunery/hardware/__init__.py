"""The CPUs and GPUs that artifacts are built for, and which of them this machine has."""
