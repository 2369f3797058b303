"""Drives the Python client for the conformance tests, as driver.cc does the C++ one.

A driver reads one command a line, and answers each with one line: `ok` and the words below, or
`error CODE REASON MESSAGE`, with `-` for no reason. A tensor is f32, and is filled with one value.

    connect ADDRESS [retries=N] [timeout=S] [session=NAME] [session_idle=S]
        [token=TEXT] [tls_ca=FILE] [client_cert=FILE] [client_key=FILE]
    array NAME ROWS COLS VALUE                  makes a local array
    put NAME ROWS COLS VALUE                    makes a resident tensor
    run OP [INPUT=NAME ...] [ATTR:NUMBER ...]   SERVER, and COUNT MIN MAX of any first output
        [keep=1] [priority=high|low] [traceparent=TEXT]
    get NAME                                    COUNT MIN MAX
    handle NAME                                 HANDLE
    attach NAME HANDLE
    session                                     NAME
    serving                                     the addresses of the replicas that get calls
    identity                                    who the server takes the client for
    close                                       also forgets every tensor

This one's argument is `blocking`, `asyncio`, or `grpcio` for the path that an HTTP proxy takes.
"""

import asyncio
import inspect
import re
import sys

import kernelserve
import numpy as np
from kernelserve.transport import sockets


async def settled(value):
    return await value if inspect.isawaitable(value) else value


def filled(rows, columns, value):
    return np.full((int(rows), int(columns)), float(value), np.float32)


def summary(array):
    return [array.size, array.min(), array.max()]


class Driver:
    def __init__(self, kind):
        self._kind, self._ks, self._values = kind, None, {}

    async def connect(self, address, *options):
        if self._kind == "grpcio":
            address = re.sub(r"(^|,)(?=\d)", r"\1ipv4:", address)
            # `ipv4:` was put only before a bare number.
            sockets.IS_SUPPORTED = not address.startswith(("localhost", "tls://"))
        types = {"retries": int, "timeout": float, "session_idle": float}
        pairs = (option.split("=") for option in options)
        connect = kernelserve.connect_async if self._kind == "asyncio" else kernelserve.connect
        self._ks = await settled(connect(address, **{k: types.get(k, str)(v) for k, v in pairs}))

    async def array(self, name, *contents):
        self._values[name] = filled(*contents)

    async def put(self, name, *contents):
        self._values[name] = await settled(self._ks.put(filled(*contents)))

    async def run(self, op, *words):
        pairs = dict(word.split("=") for word in words if "=" in word)
        options = {k: pairs.pop(k) for k in ("keep", "priority", "traceparent") if k in pairs}
        inputs = {k: self._values[v] for k, v in pairs.items()}
        attrs = {k: float(v) for k, v in (w.split(":") for w in words if ":" in w)}
        result = await settled(self._ks.run(op, inputs, **attrs, **options))
        return [result.server, *(summary(next(iter(result.values()))) if result else [])]

    async def get(self, name):
        return summary(await settled(self._values[name].numpy()))

    async def handle(self, name):
        return [self._values[name].handle]

    async def attach(self, name, handle):
        self._values[name] = await settled(self._ks.attach(handle))

    async def session(self):
        return [self._ks.session]

    async def serving(self):
        return [address for address, serves in self._ks.replicas.items() if serves]

    async def identity(self):
        return [(await settled(self._ks.info()))["identity"]]

    async def close(self):
        if self._ks:
            await settled(self._ks.close())
        self._ks, self._values = None, {}


async def main(kind):
    driver = Driver(kind)
    for line in sys.stdin:
        command, *arguments = line.split()
        try:
            words = ["ok", *(await getattr(driver, command)(*arguments) or [])]
        except kernelserve.Error as error:
            words = ["error", error.code, error.reason or "-", *str(error).split()]
        print(*(str(word).removeprefix("ipv4:") for word in words), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
