"""Where a dataset is."""

from typing import NamedTuple


class Location(NamedTuple):
    """A container (an absolute path or a URL) and the key of a dataset in it."""

    path: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.path}/{self.key}" if self.key else self.path
