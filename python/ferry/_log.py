"""Passes libferry's log lines to the logger "ferry".

A thread of Python's fetches them, so Go never calls into the interpreter, nor waits for the GIL.
"""

import contextlib
import logging
import select
import sys
import threading

from ._lib import lib, take_bytes

logger = logging.getLogger("ferry")
_starting = threading.Lock()


def log(level: int, text: str) -> None:
    if logger.hasHandlers() or sys.stderr is not sys.__stderr__ or not logging.lastResort or _stderr_has_room():
        logger.log(level, "%s", text)


def _stderr_has_room() -> bool:
    """A line that logging cannot write stays in the buffer of stderr, and then blocks or fails the program's exit."""
    poll = select.poll()
    poll.register(2, select.POLLOUT)
    return poll.poll(100) == [(2, select.POLLOUT)]


def _forward() -> None:
    while True:
        level = lib.next_log(out := bytearray(16))
        with contextlib.suppress(Exception):  # from a handler or a filter
            log(level, take_bytes(out).decode(errors="replace").removeprefix("ferry: "))


def start() -> None:
    """Starts the thread, once. If the interpreter is too near its exit for that, warnings go to stderr."""
    queue_logs = lib.queue_logs
    if _starting.acquire(blocking=False):
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_forward, name="ferry-log", daemon=True).start()
            queue_logs(logging.DEBUG)
