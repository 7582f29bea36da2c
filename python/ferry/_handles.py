"""What an agent's methods return."""

import logging
from typing import NamedTuple

from ._calls import blocking
from ._errors import FerryError, FerryTimeoutError
from ._lib import failure, lib
from ._log import log

# The CUDA events and streams of transfers that were collected in progress, by handle.
_orphans: dict[int, object] = {}


def reap_orphans() -> None:
    for handle in list(_orphans):
        if lib.try_release(handle) != 1:
            _orphans.pop(handle, None)


class _Handle:
    """It keeps its agent open. Left to the garbage collector, a transfer runs to its end."""

    __slots__ = ("_after", "_agent", "_handle")

    def __init__(self, agent: object, handle: int) -> None:
        if handle < 0:
            self._handle = 0
            raise failure(handle)
        self._agent = agent
        self._handle = handle
        # The CUDA events and streams that a posting may still wait for, by their raw handles.
        self._after: dict[int, object] | None = None

    def release(self, timeout: float | None = None) -> None:
        """Frees it now. A transfer in progress is cancelled, and no longer touches local memory.

        After a timeout or Ctrl-C the memory is still in use, and the handle still valid: call again.
        """
        while self._handle and lib.try_release(self._handle) == 1:
            try:
                blocking(lib.cancel, self._handle, timeout=timeout)
            except FerryError as error:
                if error.unconfirmed:
                    log(logging.WARNING, str(error))
                elif isinstance(error, FerryTimeoutError):
                    raise
        self._handle, self._after = 0, None

    def __del__(self) -> None:
        # At exit another object's __del__ may yet use the handle, and late in the exit lib is None.
        if not self._handle or lib is None or lib.exiting_thread:
            return
        if not self._after:
            lib.forget(self._handle)
        elif lib.try_release(self._handle) == 1:
            _orphans[self._handle] = self._after

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._handle or 'released'}>"

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


class nixl_prepped_dlist_handle(_Handle):
    """A checked list, from which make_prepped_xfer picks blocks by index."""

    __slots__ = ()
    _list: int = vars(_Handle)["_handle"]  # the slot, under a name that no other type has


class nixl_xfer_handle(_Handle):
    """A checked transfer. It can be posted any number of times, one at a time."""

    __slots__ = ()
    _request: int = vars(_Handle)["_handle"]


class nixlXferTelemetry(NamedTuple):
    """A transfer's latest posting. Times are in microseconds, rounded up."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class Path(NamedTuple):
    """The route that a transfer takes, and why nothing faster was used."""

    backend: str
    mechanism: str
    reason: str
    fallback: bool


class Event(NamedTuple):
    """Its kind is "peer up", "peer down", "notifications lost" or "events lost"."""

    peer: str
    kind: str
    error: str
    lost: int
