"""The search algorithms. `pyproject.toml` names each with an entry point."""
