"""The protocol's messages, with their bulk bytes kept out of protobuf.

The classes are built from a descriptor set, since generated code is tied to protobuf's version.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kernelserve._dtypes import Array

Message = Any

INLINE, RESIDENT, AUTO, SHARED = range(4)  # Of the enum Delivery.
_BULK_TAG = 15 << 3 | 2


def _load_classes(pool: Any) -> dict[str, Any]:
    """Of nested messages too, which protobuf would otherwise make anew after each collection."""
    data = files("kernelserve").joinpath("protocol.binpb").read_bytes()
    classes = {}
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.AddSerializedFile(file.SerializeToString())
        for outer in pool.FindFileByName(file.name).message_types_by_name.values():
            for descriptor in (outer, *outer.nested_types):
                name = descriptor.full_name.removeprefix("kernelserve.v1.")
                classes[name] = message_factory.GetMessageClass(descriptor)
    return classes


# A pool of our own leaves users free to import generated stubs too.
_pool: Any = descriptor_pool.DescriptorPool()
_classes = _load_classes(_pool)


def message(name: str, /, **fields: Any) -> Message:
    return _classes[name](**fields)


def parse(name: str, data: bytes) -> Message:
    """Faster than `decode` for a small message, but it copies the bulk bytes."""
    return _classes[name].FromString(bytes(data))


def to_dict(source: Message) -> dict[str, Any]:
    """Every field as plain values. A message of one `oneof`, an attribute, becomes its value."""

    def plain(value: Any) -> Any:
        if isinstance(value, str | int | float):
            return value
        if not hasattr(value, "ListFields"):
            return [plain(item) for item in value]
        if value.DESCRIPTOR.name == "AttrValue":
            return next((item for _, item in value.ListFields()), None)
        return to_dict(value)

    return {field.name: plain(getattr(source, field.name)) for field in source.DESCRIPTOR.fields}


def bulk_header(size: int) -> bytes:
    header = bytearray([_BULK_TAG])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def encode(head: Message, payloads: Iterable[Array] = ()) -> bytes:
    """Serialises a message, and appends arrays of bytes as its field 15."""
    parts = [head.SerializeToString()]
    for payload in payloads:
        parts += [bulk_header(payload.size), payload.data]
    return b"".join(parts)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _fields(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each top-level field's tag, its start, its contents' start, and its end."""
    at = 0
    while at < len(data):
        start = at
        tag, at = _read_varint(data, at)
        size = {1: 8, 5: 4}.get(tag & 7, 0)
        if size == 0:
            value, at = _read_varint(data, at)
            size = value if tag & 7 == 2 else 0
        yield tag, start, at, at + size
        at += size


def find_final_bulk(head: bytes, size: int) -> int | None:
    """Where field 15's contents start in `head`, if they end its message of `size` bytes."""
    with suppress(IndexError):
        for tag, _, contents, end in _fields(head):
            if tag == _BULK_TAG:
                return contents if end == size else None
    return None


def decode(name: str, data: bytes) -> tuple[Message, list[memoryview]]:
    """Parses all but field 15, whose entries come back as views of `data`."""
    view = memoryview(data)
    others, payloads = [], []
    for tag, start, contents, end in _fields(data):
        if tag == _BULK_TAG:
            payloads.append(view[contents:end])
        else:
            others.append(view[start:end])
    return _classes[name].FromString(b"".join(others)), payloads
