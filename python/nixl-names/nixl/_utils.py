"""The memory helpers that examples written for NIXL use."""

import ctypes

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def malloc_passthru(size: int) -> int:
    return int(_libc.malloc(ctypes.c_size_t(size)))


def free_passthru(addr: int) -> None:
    _libc.free(ctypes.c_void_p(addr))


def ba_buf(addr: int, size: int) -> None:
    ctypes.memset(addr, 0xBA, size)


def verify_transfer(addr1: int, addr2: int, size: int) -> None:
    if ctypes.string_at(addr1, size) != ctypes.string_at(addr2, size):
        raise AssertionError(f"the {size} bytes at {addr1:#x} and {addr2:#x} differ")
