"""As much of HTTP/2's header coding as gRPC's own servers use: all but Huffman's code."""

from collections import deque
from functools import lru_cache

_STATIC_ENTRIES = 61  # None of them is a header that we read.
_MOST_DYNAMIC_ENTRIES = 128  # 4,096 bytes, at 32 or more each.


def _string(text: str) -> bytes:
    data, size = text.encode(), bytearray()
    rest = len(data)
    if rest >= 0x7F:
        size.append(0x7F)
        rest -= 0x7F
        while rest >= 0x80:
            size.append(rest & 0x7F | 0x80)
            rest >>= 7
    return bytes([*size, rest]) + data


@lru_cache(256)
def encode(headers: tuple[tuple[str, str], ...]) -> bytes:
    """In the literal form, which leaves the receiver's table alone."""
    return b"".join(b"\0" + _string(name) + _string(value) for name, value in headers)


def _read_integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    value, shift = block[at] & mask, 0
    more = value == mask
    while more:
        at += 1
        value += (block[at] & 0x7F) << shift
        shift, more = shift + 7, block[at] >= 0x80
    return value, at + 1


def _read_string(block: bytes, at: int) -> tuple[str, int]:
    size, start = _read_integer(block, at, 0x7F)
    is_huffman = block[at] & 0x80
    return "" if is_huffman else block[start : start + size].decode("latin-1"), start + size


class Decoder:
    """For one connection. Static entries and Huffman-coded strings come out empty."""

    def __init__(self) -> None:
        # Indices count from the newest, so entries that the sender has evicted do no harm.
        self._table: deque[tuple[str, str]] = deque(maxlen=_MOST_DYNAMIC_ENTRIES)

    def decode(self, block: bytes) -> dict[str, str]:
        """Raises IndexError for a malformed block."""
        headers, at = {}, 0
        while at < len(block):
            first = block[at]
            if first & 0x80:
                index, at = _read_integer(block, at, 0x7F)
                name, value = self._entry(index)
            elif first & 0xE0 == 0x20:  # The table's new size.
                _, at = _read_integer(block, at, 0x1F)
                continue
            else:
                is_stored = first & 0x40
                index, at = _read_integer(block, at, 0x3F if is_stored else 0x0F)
                name, at = (self._entry(index)[0], at) if index else _read_string(block, at)
                value, at = _read_string(block, at)
                if is_stored:
                    self._table.appendleft((name, value))
            headers[name] = value
        return headers

    def _entry(self, index: int) -> tuple[str, str]:
        return ("", "") if index <= _STATIC_ENTRIES else self._table[index - _STATIC_ENTRIES - 1]
