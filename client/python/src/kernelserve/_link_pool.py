"""The links to one server, each lent to one call at a time."""

import errno
import threading
import time

from kernelserve import _errors
from kernelserve._address import Address
from kernelserve._link import Link, TurnedAway
from kernelserve._scope import Cancellation, Scope

_MOST_LINKS = 32  # Further requests share a channel.
_IDLE_SECONDS = 10  # An idle link answers no ping, and the server's first comes after 30 s.
_REDIAL_SECONDS = 0.1


def _means_no_room(error: OSError) -> bool:
    return isinstance(error, TurnedAway) or error.errno in (errno.EMFILE, errno.ENFILE)


class LinkPool:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._closed = False
        self._lock = threading.Lock()
        self._returned = threading.Condition(self._lock)
        self._idle: list[Link] = []
        self._busy: set[Link] = set()

    @property
    def is_full(self) -> bool:
        return len(self._busy) >= _MOST_LINKS

    def borrow(self, scope: Scope, cancellation: Cancellation | None) -> Link:
        """The link must go to `give_back`, with the same cancellation.

        Without room for a link there is none for a channel either, so calls then take turns.
        """
        while True:
            try:
                return self._lend(scope, cancellation)
            except OSError as error:
                cancelled = cancellation is not None and cancellation.cancelled.is_set()
                if cancelled or not (_means_no_room(error) and self._await_return(scope)):
                    raise

    def give_back(self, link: Link, cancellation: Cancellation | None) -> None:
        if cancellation:
            cancellation.forget(link)
        with self._lock:
            self._busy.remove(link)
            if link.is_idle and len(self._idle) < _MOST_LINKS:
                self._idle.append(link)
                self._returned.notify()
                return
        link.close()

    def close_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        with self._lock:
            old = [link for link in self._idle if time.monotonic() - link.started_at >= seconds]
            self._idle = [link for link in self._idle if link not in old]
        for link in old:
            link.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for link in self._busy:
                link.cancel()
        self.close_idle(0)

    def _lend(self, scope: Scope, cancellation: Cancellation | None) -> Link:
        link = self._take_idle(scope) or Link(self._address, scope)
        with self._lock:
            self._busy.add(link)
            if self._closed:
                link.cancel()
        if cancellation:
            cancellation.watch(link)
        try:
            if not link.is_greeted:
                link.greet()
        except BaseException:
            self._discard(link, cancellation)
            raise
        return link

    def _take_idle(self, scope: Scope) -> Link | None:
        while True:
            with self._lock:
                if self._closed:
                    raise _errors.Cancelled("the client is closed")
                if not self._idle:
                    return None
                link = self._idle.pop()
                self._busy.add(link)  # At once, so that others know that it is worth waiting for.
            if link.resume(scope):
                return link
            self._discard(link, None)

    def _discard(self, link: Link, cancellation: Cancellation | None) -> None:
        link.cancel()
        self.give_back(link, cancellation)

    def _await_return(self, scope: Scope) -> bool:
        """False if there is no link to wait for, or no time."""
        with self._lock:
            if self._idle:
                return True
            remaining = scope.remaining()
            if remaining == 0 or not any(link.is_greeted for link in self._busy):
                return False
            self._returned.wait(min(remaining or _REDIAL_SECONDS, _REDIAL_SECONDS))
            return True
