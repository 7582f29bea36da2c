"""Closes agents: on request, when they are collected, and at exit."""

import atexit
import contextlib
import logging
import os
import threading
import weakref

from ._calls import slices
from ._errors import FerryHeldError, FerryTimeoutError
from ._lib import failure, lib
from ._log import log

Kept = dict[tuple[int, bytes], list[object]]


class Lifetime:
    """What has to outlive an agent's Python object until the agent has closed."""

    def __init__(self, agent: object, handle: int) -> None:
        self.kept: Kept = {}
        """The storage of registered tensors."""
        self.closing = False
        self.requested = False
        """Whether the program closed it. If not, the program's clean-up may have yet to run."""
        self.held = ""
        """Who can still touch its memory, now that it has closed."""
        self._process = os.getpid()
        self._call: int = lib.call_new(handle, -1)
        weakref.finalize(agent, self.close).atexit = False
        _open.add(self)
        _Exit.register()

    def begin(self) -> None:
        self.closing = True
        lib.agent_close(self._call)

    def wait(self, timeout: float | None = None) -> None:
        for seconds in slices(timeout):
            if self not in _open:
                return
            if (code := lib.wait(self._call, seconds)) <= 0:
                return self._conclude(code)
        raise FerryTimeoutError(f"the agent is still closing after {timeout} s: keep its memory, and call again")

    def _conclude(self, code: int) -> None:
        error = failure(code) if code else None
        if self in _open and isinstance(error, FerryHeldError):
            self.held = str(error)
        try:
            _open.remove(self)
        except KeyError:  # another thread waited too
            return
        if self.held:
            _abandoned.append(self.kept.copy())
        self.kept.clear()
        if error:
            log(logging.WARNING, str(error))

    def close(self, timeout: float | None = None) -> None:
        """An interrupted close goes on, and keeps the tensors until a later one has seen it end."""
        if self in _open:
            self.begin()
            self.wait(timeout)
        if lib.exiting_thread is None and os.getpid() == self._process:
            lib.agent_close(self._call)  # now that it has ended, this frees the handles
            lib.forget(self._call)


_open: set[Lifetime] = set()
# Tensors that a stopped peer could still write to when their agent closed.
_abandoned: list[Kept] = []
os.register_at_fork(after_in_child=_open.clear)


class _Exit:
    """Closes every agent after the last atexit function, and before modules and their memory are freed.

    That is when atexit drops its functions, and with them this object. Handles stay
    valid, so that a __del__ can still learn how a transfer ended.
    """

    registered = False
    exiting = False

    @classmethod
    def register(cls) -> None:
        if not cls.registered:
            cls.registered = True
            atexit.register(setattr, cls(), "exiting", True)
            atexit.unregister(logging.shutdown)  # it has to follow the lines that closing logs

    def __del__(self) -> None:
        if not self.exiting:  # atexit's functions were dropped without being run
            return
        lib.exiting_thread, agents = threading.get_ident(), list(_open)
        with contextlib.suppress(KeyboardInterrupt):
            for agent in agents:
                agent.begin()
            for agent in agents:
                agent.wait()
        _open.clear()
        _abandoned.extend(agent.kept for agent in agents)
        logging.shutdown()
