"""What an agent's methods return."""

import logging
from typing import NamedTuple

from ._lib import failure, lib

logger = logging.getLogger("ferry")


class _Handle:
    """It keeps its agent open. Left to the garbage collector, a transfer runs to its end."""

    __slots__ = ("_agent", "_handle")

    def __init__(self, agent: object, handle: int) -> None:
        if handle < 0:
            self._handle = 0
            raise failure(handle)
        self._agent = agent
        self._handle = handle

    def release(self) -> None:
        """Frees it now. A transfer in progress is cancelled, and no longer touches local memory."""
        handle, self._handle = self._handle, 0
        if handle and (code := lib.release(handle)) and (error := failure(code)).unconfirmed:
            logger.warning("%s", error)

    def __del__(self) -> None:
        if self._handle and lib is not None:  # it is None late in the interpreter's exit
            lib.forget(self._handle)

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
