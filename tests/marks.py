import pytest


def exhaustively(*case, **options):
    """A case that `make test-all` runs, and `make test` leaves out."""
    return pytest.param(*case, marks=pytest.mark.exhaustive, **options)


def first(count, cases):
    """`make test` runs so many of the cases, and `make test-all` the rest too."""
    return [case if place < count else exhaustively(case) for place, case in enumerate(cases)]
