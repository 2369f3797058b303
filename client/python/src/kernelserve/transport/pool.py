"""The connections to one server, each lent to one call at a time."""

import errno
import ssl
import threading
import time

from kernelserve import _errors
from kernelserve.transport.address import Address
from kernelserve.transport.call import Call
from kernelserve.transport.http2 import Connection, ConnectionLimit

_MOST_CONNECTIONS = 32  # Further requests share one of grpcio's channels.
_IDLE_SECONDS = 10  # An idle connection answers no ping, so it is closed before one is due.
_REDIAL_SECONDS = 0.1


def _means_no_room(error: OSError) -> bool:
    return isinstance(error, ConnectionLimit) or error.errno in (errno.EMFILE, errno.ENFILE)


class ConnectionPool:
    def __init__(self, address: Address, tls: ssl.SSLContext | None) -> None:
        self._address, self._tls = address, tls
        self._closed = False
        # The garbage collector may end a loop, and give back its connection, at any instant.
        self._lock = threading.RLock()
        self._idle: list[Connection] = []
        self._busy: dict[Connection, Call] = {}
        self._returned = threading.Lock()  # A binary semaphore, which `give_back` raises.

    @property
    def is_full(self) -> bool:
        return len(self._busy) >= _MOST_CONNECTIONS

    def borrow(self, call: Call) -> Connection:
        """Calls take turns on the open connections when either end has no room for another."""
        while True:
            try:
                return self._lend(call)
            except OSError as error:
                self.reclaim(call)
                if call.is_cancelled or not (_means_no_room(error) and self._await_return(call)):
                    raise

    def give_back(self, connection: Connection, call: Call) -> None:
        """Keeps the connection if its last call ended cleanly, and otherwise closes it."""
        if call.cancellation:
            call.cancellation.forget(connection)
        with self._lock:
            if self._busy.get(connection) is not call:  # It was reclaimed.
                return
            is_kept = connection.is_idle and len(self._idle) < _MOST_CONNECTIONS
            if not is_kept:  # While it is still listed, so that `reclaim` can make up for Ctrl-C.
                connection.close()
            del self._busy[connection]
            if is_kept:
                self._idle.append(connection)
                if self._returned.locked():
                    self._returned.release()

    def reclaim(self, call: Call) -> None:
        """Closes what the call has not given back, which cancels its RPC on the server."""
        for connection, borrower in self._busy.copy().items():
            if borrower is call:
                connection.cancel()
                self.give_back(connection, call)

    def close_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        with self._lock:
            old = [each for each in self._idle if time.monotonic() - each.started_at >= seconds]
            self._idle = [each for each in self._idle if each not in old]
        for connection in old:
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in list(self._busy):
                connection.cancel()
        self.close_idle(0)

    def _lend(self, call: Call) -> Connection:
        connection = self._take_idle(call)
        if connection is None:
            connection = Connection(self._address, self._tls, call)
            with self._lock:
                self._busy[connection] = call
                if self._closed:
                    connection.cancel()
        if call.cancellation:
            call.cancellation.watch(connection)
        if not connection.is_established:
            connection.handshake()
        return connection

    def _take_idle(self, call: Call) -> Connection | None:
        while True:
            with self._lock:
                if self._closed:
                    raise _errors.Cancelled("the client is closed")
                if not self._idle:
                    return None
                connection = self._idle.pop()
                self._busy[connection] = call
            if connection.resume(call):
                return connection
            self.reclaim(call)

    def _await_return(self, call: Call) -> bool:
        """False if there is no connection to wait for, or no time."""
        with self._lock:
            if self._idle:
                return True
            remaining = call.remaining()
            if remaining == 0 or not any(each.is_established for each in self._busy):
                return False
        self._returned.acquire(timeout=min(remaining or _REDIAL_SECONDS, _REDIAL_SECONDS))
        return True
