"""HTTP/2 header blocks. `hpack` codes them, and caches keep it off the path of a small call."""

from functools import lru_cache

import hpack

_MOST_CACHED_BLOCKS = 64


@lru_cache(256)
def _encode_header(name: str, value: str) -> bytes:
    # A sensitive header stays out of the receiver's table, so its bytes suit any connection.
    # `add` also keeps it out of the debug log, where `encode` would print a token.
    return hpack.Encoder().add((name.encode(), value.encode()), sensitive=True)


@lru_cache(256)
def encode(headers: tuple[tuple[str, str], ...]) -> bytes:
    return b"".join(_encode_header(name, value) for name, value in headers)


class Decoder:
    """For one connection, whose blocks it must get in order."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder()
        self._cache: dict[bytes, dict[str, str]] = {}

    def decode(self, block: bytes) -> dict[str, str]:
        """The result must not be changed. A malformed block is an `hpack.HPACKError`."""
        if (headers := self._cache.get(block)) is not None:
            return headers
        before = self._table()
        pairs = self._decoder.decode(block, raw=True)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}
        # A block means the same for as long as the dynamic table does not change.
        if self._table() == before and len(self._cache) < _MOST_CACHED_BLOCKS:
            self._cache[block] = headers
        else:
            self._cache.clear()
        return headers

    def _table(self) -> tuple[object, ...]:
        table = self._decoder.header_table
        return table.maxsize, *table.dynamic_entries
