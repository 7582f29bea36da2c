"""The binding to libferry, which loads when the first agent is made."""

import ctypes
import os
import struct
import threading
from pathlib import Path
from typing import Any

from . import _shim
from ._errors import BY_CODE, HELD, TIMEOUT, UNCONFIRMED, FerryError, HeldAtDeadline, nixlNotAllowedError

# The functions of ferry.h: the type of the result, and then those of the arguments.
#   i: int   q: a 64-bit integer   d: double   p: a pointer, as None, an address or a buffer
#   b: a buffer, as its pointer (NULL if empty) and its length   x: indices, as their pointer and count
SIGNATURES = {
    "error": "q",
    "error_is": "ii",
    "queue_logs": "ii",
    "next_log": "ip",
    "call_new": "qqd",
    "call_stop": "iq",
    "agent_new": "qpp",
    "agent_close": "iq",
    "register": "iqipqp",
    "deregister": "iqipq",
    "get_metadata": "iqp",
    "get_partial_metadata": "iqipqp",
    "load_metadata": "iqbp",
    "invalidate_metadata": "iqp",
    "check_metadata": "iqpipq",
    "send_metadata": "iqp",
    "send_partial_metadata": "iqipqpp",
    "fetch_metadata": "iqppp",
    "withdraw_metadata": "iqp",
    "connect": "iqp",
    "fence": "iqp",
    "prepare": "qqpipq",
    "prepare_strided": "qqpipq",
    "make_request": "qiqxqxb",
    "create_request": "qqiipqipqpb",
    "post": "iqp",
    "status": "iq",
    "wait": "iqd",
    "cancel": "iq",
    "stream_wait_for": "iqqd",
    "try_release": "iq",
    "forget": "iq",
    "get_telemetry": "iqp",
    "get_path": "iqp",
    "estimate": "qq",
    "notify": "iqpb",
    "try_notify": "iqpb",
    "get_notifs": "qqdp",
    "get_events": "iqp",
}


def _bind(function: Any, signature: str) -> Any:
    return _shim.bind(struct.pack("P", ctypes.cast(function, ctypes.c_void_p).value) + signature.encode())


class _Library:
    """Has a method for each function. Loading starts Go's runtime, which cannot survive a fork."""

    loading = threading.Lock()
    loaded = False
    exiting_thread: int | None = None
    """Set once the interpreter's exit has begun to close the agents."""

    def __getattr__(self, name: str) -> Any:
        if name not in SIGNATURES and name != "free":
            raise AttributeError(name)
        with self.loading:
            if not self.loaded:
                self._load()
        if name not in self.__dict__:
            raise nixlNotAllowedError(
                "ferry cannot run in a process that was forked after an agent was made: "
                "use multiprocessing's spawn or forkserver method, or fork first"
            )
        return self.__dict__[name]

    def _load(self) -> None:
        library, libc = ctypes.CDLL(str(Path(__file__).with_name("libferry.so"))), ctypes.CDLL(None)
        for name, signature in SIGNATURES.items():
            setattr(self, name, _bind(library["ferry_" + name], signature))
        self.free, self.loaded = _bind(libc.free, "iq"), True

    def _after_fork(self) -> None:
        self.loading = threading.Lock()
        if self.loaded:
            for name in SIGNATURES:
                self.__dict__.pop(name, None)
            self.__dict__.update(forget=lambda _: 0, try_release=lambda _: 0)  # clean-up still runs


lib = _Library()
os.register_at_fork(after_in_child=lib._after_fork)


def failure(code: int) -> FerryError:
    """The exception for the calling thread's latest error."""
    if lib.exiting_thread not in (None, threading.get_ident()):
        raise SystemExit  # ends a daemon thread quietly, now that its agent has been closed under it
    kind = HeldAtDeadline if code == HELD and lib.error_is(TIMEOUT) else BY_CODE[code]
    error = kind(ctypes.string_at(lib.error()).decode(errors="replace"))
    error.unconfirmed = bool(lib.error_is(UNCONFIRMED))
    return error


def check(result: int) -> int:
    if result < 0:
        raise failure(result)
    return result


def fetch(function: Any, *args: object) -> bytes:
    """Calls a function whose last argument is a ferry_bytes to fill."""
    check(function(*args, out := bytearray(16)))
    return take_bytes(out)


def take_bytes(out: bytearray) -> bytes:
    """Copies and frees a ferry_bytes."""
    address, size = struct.unpack("PN", out)
    data = ctypes.string_at(address, size)
    lib.free(address)
    return data


def encode(value: str | bytes, argument: str) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    raise TypeError(f"{argument} must be str or bytes, not {type(value).__name__}")


def name(value: str | bytes, argument: str) -> bytes:
    encoded = encode(value, argument)
    if 0 in encoded:
        raise ValueError(f"{argument} must not contain a NUL character")
    return encoded
