import pytest


def exhaustively(*case, **options):
    """A case that `make test-all` runs, and `make test` leaves out."""
    return pytest.param(*case, marks=pytest.mark.exhaustive, **options)
