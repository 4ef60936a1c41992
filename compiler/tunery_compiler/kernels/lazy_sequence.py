"""A sequence whose items are made when they are asked for."""

from abc import abstractmethod
from collections.abc import Sequence
from random import Random
from typing import TypeVar, overload

Item = TypeVar("Item")


class LazySequence(Sequence[Item]):
    @abstractmethod
    def at(self, position: int) -> Item:
        """`position` is in range, and not negative."""

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...

    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        found = range(len(self))[index]
        return self.at(found) if isinstance(found, int) else list(map(self.at, found))

    def sample(self, random: Random) -> Item:
        """Each is as likely as the others."""
        return self.at(random.randrange(len(self)))
