"""The binding to libferry, which loads when the first agent is made."""

import ctypes
import os
import threading
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import BY_CODE, UNCONFIRMED, FerryError, nixlNotAllowedError


class Bytes(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("len", c_size_t)]


class Notif(ctypes.Structure):
    _fields_ = [("sender", c_char_p), ("msg", c_void_p), ("len", c_size_t)]


_TYPES: dict[str, Any] = {
    "i": c_int,
    "q": c_int64,
    "n": c_size_t,
    "u": c_uint64,
    "d": c_double,
    "p": c_void_p,
    "s": c_char_p,
}

# The functions of ferry.h: the type of the result, and then those of the arguments.
SIGNATURES = {
    "error": "s",
    "error_is": "ii",
    "agent_new": "qss",
    "agent_close": "iq",
    "register": "iqipns",
    "deregister": "iqipn",
    "get_metadata": "iqp",
    "get_partial_metadata": "iqipnp",
    "load_metadata": "iqpnp",
    "invalidate_metadata": "iqs",
    "check_metadata": "iqsipn",
    "send_metadata": "iqs",
    "send_partial_metadata": "iqipnss",
    "fetch_metadata": "iqsss",
    "withdraw_metadata": "iqs",
    "connect": "iqs",
    "fence": "iqs",
    "prepare": "qqsipn",
    "prepare_strided": "qqsipn",
    "make_request": "qiqpnqpnpn",
    "create_request": "qqiipnipnspn",
    "post": "iqp",
    "status": "iq",
    "wait": "iqd",
    "cancel": "iq",
    "stream_wait": "iqu",
    "release": "iq",
    "forget": "iq",
    "get_telemetry": "iqp",
    "get_path": "iqp",
    "estimate": "qq",
    "notify": "iqspn",
    "get_notifs": "qqdp",
    "get_events": "iqp",
}


class _Library:
    """Has a method for each function. Loading starts Go's runtime, which cannot survive a fork."""

    loading = threading.Lock()
    loaded = False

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
        path, libc = Path(__file__).with_name("libferry.so"), ctypes.CDLL(None)
        libc.dlopen.restype, libc.dlerror.restype, libc.free.argtypes = c_void_p, c_char_p, [c_void_p]
        # CDLL would bind every symbol now, including NVML's, which may be absent.
        handle = libc.dlopen(os.fsencode(path), os.RTLD_LAZY)
        if not handle:
            raise ImportError(libc.dlerror().decode())
        library = ctypes.CDLL(str(path), handle=handle)
        for name, signature in SIGNATURES.items():
            function = library["ferry_" + name]
            function.restype, *function.argtypes = (_TYPES[letter] for letter in signature)
            setattr(self, name, function)
        self.free, self.loaded = libc.free, True

    def _after_fork(self) -> None:
        self.loading = threading.Lock()
        if self.loaded:
            for name in SIGNATURES:
                self.__dict__.pop(name, None)
            self.__dict__.update(forget=lambda _: 0, agent_close=lambda _: 0)  # finalizers still run


lib = _Library()
os.register_at_fork(after_in_child=lib._after_fork)


def failure(code: int) -> FerryError:
    """The exception for the calling thread's latest error."""
    error = BY_CODE[code](lib.error().decode(errors="replace"))
    error.unconfirmed = bool(lib.error_is(UNCONFIRMED))
    return error


def check(result: int) -> int:
    if result < 0:
        raise failure(result)
    return result


def fetch(function: Any, *args: object) -> bytes:
    """Calls a function whose last argument is a ferry_bytes to fill."""
    out = Bytes()
    check(function(*args, ctypes.byref(out)))
    data = ctypes.string_at(out.data, out.len)
    lib.free(out.data)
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
