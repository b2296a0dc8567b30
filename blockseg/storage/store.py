"""A folder of tables, one per shard, with its description in `attributes.json`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockseg.storage.files import read_json, write_json
from blockseg.storage.location import Location
from blockseg.storage.tables import Table


class Store:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.path = Path(location.path, location.key)

    def sibling(self, suffix: str) -> "Store":
        return Store(Location(self.location.path, f"{self.location.key}_{suffix}"))

    @property
    def attrs(self) -> dict[str, Any]:
        return read_json(self.path / "attributes.json") or {}

    @attrs.setter
    def attrs(self, attrs: dict[str, Any]) -> None:
        write_json(self.path / "attributes.json", attrs)

    def update_attrs(self, attrs: dict[str, Any]) -> None:
        self.attrs |= attrs

    def file(self, shard: int | str) -> Path:
        return self.path / f"{shard}.table"

    def __getitem__(self, shard: int | str) -> Table:
        return Table(self.file(shard))

    def collect(self, address: int, senders: Iterable[int], *names: str) -> list[np.ndarray]:
        """Join the parcels that the senders, of which there is at least one, wrote for this address."""
        parcels = [self[sender].parcel(address, *names) for sender in senders]
        return [np.concatenate(parts) for parts in zip(*parcels, strict=True)]


class Routes:
    """Which shards wrote parcels for which address, so that no reader opens a file in vain."""

    def __init__(self, table: Table, name: str = "routes") -> None:
        self._addresses, self._senders = table[name]

    @staticmethod
    def pack(addresses_of: dict[int, Sequence[int]]) -> np.ndarray:
        senders = np.repeat(np.fromiter(addresses_of, np.int64), [len(a) for a in addresses_of.values()])
        addresses = np.fromiter((address for each in addresses_of.values() for address in each), np.int64)
        return np.stack([addresses, senders])[:, np.lexsort((senders, addresses))]

    def senders(self, address: int) -> list[int]:
        return self._senders[slice(*np.searchsorted(self._addresses, [address, address + 1]))].tolist()
