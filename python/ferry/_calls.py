"""Waits that obey Ctrl-C. Python handles a signal only between calls into libferry, so each is kept short."""

import math
import threading
import time
from collections.abc import Callable, Iterator

from ._errors import ACTIVE, FerryTimeoutError
from ._lib import check, lib

_SLICE = 0.05
# How long after its deadline a call has to fail by itself, with an error that says more.
_GRACE = 0.05


def slices(timeout: float | None, grace: float = 0) -> Iterator[float]:
    """Cuts a wait into short ones."""
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds, or None")
    end = time.monotonic() + (math.inf if timeout is None else max(timeout, 0) + grace)
    while (left := end - time.monotonic()) > _SLICE:
        yield _SLICE
    yield max(left, 0)


def blocking(
    function: Callable[..., int],
    handle: int,
    *args: object,
    timeout: float | None,
    on_success: Callable[[], None] = lambda: None,
) -> int:
    """Calls a function that may wait, and checks its result.

    on_success runs if it succeeded, even when Ctrl-C came too late to stop it.
    """
    if timeout is None and threading.get_ident() != threading.main_thread().ident:  # no signal is handled here
        result = check(function(handle, *args))
        on_success()
        return result
    call, result = check(lib.call_new(handle, -1 if timeout is None else max(timeout, 0))), ACTIVE
    try:
        for seconds in slices(timeout, _GRACE):
            if (result := function(call, *args)) == ACTIVE and lib.wait(call, seconds) <= 0:
                result = function(call, *args)
            if result != ACTIVE:
                return check(result)
        raise FerryTimeoutError(f"the call has not ended after {timeout} s")
    finally:
        if result == ACTIVE:
            lib.call_stop(call)
            result = -abs(lib.wait(call, _SLICE))
        lib.forget(call)
        if result >= 0:
            on_success()
