"""Descriptor lists, and the conversion of what users pass into the arrays that libferry reads."""

from __future__ import annotations

import io
import pickle
import struct
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from . import _shim
from ._errors import nixlNotFoundError, nixlNotSupportedError
from ._lib import encode

_DESC = struct.Struct("3Q")
_T = TypeVar("_T")
_L = TypeVar("_L", bound="_DList")


class nixl_mem_t(IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


MEM_TYPES = dict(zip(("DRAM", "VRAM", "BLOCK", "OBJ", "FILE"), nixl_mem_t, strict=True))
MEM_TYPES.update(cpu=nixl_mem_t.DRAM_SEG, cuda=nixl_mem_t.VRAM_SEG)
OPERATIONS = {"READ": 0, "WRITE": 1}


def choose(table: Mapping[str, _T], key: object, argument: str) -> _T:
    """Looks a name up in any case."""
    for name, value in table.items():
        if name.lower() == str(key).lower():
            return value
    raise KeyError(f"{argument} is {key!r}: use one of {', '.join(table)}")


def kind_of(mem_type: str | nixl_mem_t | None, argument: str) -> nixl_mem_t:
    kind = MEM_TYPES.get(mem_type) if isinstance(mem_type, str) else mem_type
    if mem_type is None:
        raise ValueError(f"mem_type is needed unless {argument} holds tensors")
    if not isinstance(kind, nixl_mem_t):
        kind = choose(MEM_TYPES, mem_type, "mem_type")
    if kind > 1:
        raise nixlNotSupportedError(f"mem_type is {mem_type!r}: ferry moves only DRAM and VRAM")
    return kind


def integers(array: Any, argument: str, *shape: int) -> Any:
    """Checks an array whose first dimension is free, and makes its items contiguous and 64 bits wide."""
    if array.shape[1:] != shape or not array.ndim:
        raise ValueError(f"{argument} has the shape {array.shape}, not {('N', *shape)}".replace("'", ""))
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{argument} holds {array.dtype}, not integers")
    if array.itemsize == 8 and array.dtype.isnative and array.dtype.kind in "iu":
        return np.ascontiguousarray(array)
    return array.astype(np.int64, order="C")


def indices(values: Any, argument: str) -> Any:
    """Converts indices of a type that the shim does not take, or says what is wrong with them."""
    array = _as_array(values, argument)
    unsigned, array = array.dtype.kind == "u", integers(array, argument)
    converted = np.empty(len(array), np.int64)  # aligned, and with the plain format that the shim knows
    converted[:] = array
    if unsigned and converted.size and converted.min() < 0:
        raise ValueError(f"{argument} holds {converted.view(np.uint64).max()}, which is too large for an index")
    return converted


def _as_array(values: Any, argument: str) -> Any:
    """NumPy makes floats or objects of integers that share no type. This converts them one by one."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument} must be a flat sequence of integers: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "fO" or not all(isinstance(v, (int, np.integer)) for v in values):
        return array
    try:
        return np.array([int(value) for value in values], np.int64)
    except OverflowError:
        raise ValueError(f"{argument} holds a number that is too large for an index") from None


class _DList:
    """Descriptors, packed as an array of ferry_desc."""

    __slots__ = ("_data", "_kind", "_labels", "_tensors")
    _fields = 3
    _layout = "(address, length, device)"

    def __init__(self, type: nixl_mem_t, descs: Any = 0, _argument: str = "descs") -> None:
        self._kind = type
        self._labels: list[Any] | None = None
        self._tensors: Sequence[Any] = ()
        if isinstance(descs, np.ndarray):
            self._data: bytes | bytearray = integers(descs, _argument, 3).tobytes()
        elif isinstance(descs, int):
            self._data = bytes(descs * _DESC.size)
        else:
            try:
                self._data = self._pack(descs)
            except TypeError as error:
                raise TypeError(f"{_argument} must hold tuples of {self._layout}: {error}") from None

    def _pack(self, descs: Sequence[Any]) -> bytes:
        return _shim.pack(descs if isinstance(descs, list) else list(descs), self._fields)

    @classmethod
    def _of(cls: type[_L], descs: Any, mem_type: str | None, argument: str) -> _L:
        if isinstance(descs, cls):
            return descs
        if isinstance(descs, np.ndarray) or isinstance(descs, (list, tuple)) and not _holds_tensors(descs):
            return cls(kind_of(mem_type, argument), descs, argument)
        tensors = list(descs) if isinstance(descs, (list, tuple)) else [descs]
        if not _holds_tensors(tensors):
            raise TypeError(
                f"{argument} is a {type(descs).__name__}: pass tuples, an Nx3 array, tensors or a {cls.__name__}"
            )
        kinds, rows = zip(*(describe(tensor, argument) for tensor in tensors), strict=True)
        if len(set(kinds)) > 1:
            raise ValueError(f"{argument} mixes CPU and CUDA tensors")
        made = cls(kinds[0])
        made._data, made._tensors = b"".join(rows), tensors if cls is nixlRegDList else ()
        return made

    def _splice(self, start: int, stop: int, descs: list[Any]) -> None:
        added = type(self)(self._kind, descs, "desc")
        if self._fields == 4:
            self._labels = self._labels or [b""] * self.descCount()
            self._labels[start:stop] = added._labels or []
        if not isinstance(self._data, bytearray):  # from now on it changes in place, and is never shared
            self._data = bytearray(self._data)
        self._data[start * _DESC.size : stop * _DESC.size] = added._data

    def _array(self) -> tuple[int, bytes | bytearray, int]:
        """The arguments that libferry takes for a list."""
        return self._kind, self._data, len(self._data) // 24

    def _keys(self) -> list[tuple[int, bytes]]:
        """What describe gives for each descriptor."""
        return [(self._kind, bytes(self._data[at : at + 24])) for at in range(0, len(self._data), 24)]

    def _position(self, i: int) -> int:
        return range(self.descCount())[i]

    def getType(self) -> nixl_mem_t:
        return self._kind

    def descCount(self) -> int:
        return len(self._data) // 24

    def isEmpty(self) -> bool:
        return not self._data

    def __getitem__(self, i: int) -> tuple[Any, ...]:
        return _DESC.unpack_from(self._data, self._position(i) * _DESC.size)

    def __setitem__(self, i: int, desc: tuple[Any, ...]) -> None:
        self._splice(self._position(i), self._position(i) + 1, [desc])

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self._splice(self.descCount(), self.descCount(), [desc])

    append = addDesc

    def remDesc(self, i: int) -> None:
        self._splice(self._position(i), self._position(i) + 1, [])

    def clear(self) -> None:
        self._splice(0, self.descCount(), [])

    def index(self, desc: tuple[Any, ...]) -> int:
        for i, row in enumerate(_DESC.iter_unpack(self._data)):
            if row == tuple(desc[:3]):
                return i
        raise nixlNotFoundError(f"{desc} is not in the list")

    def print(self) -> None:
        print(self, *(self[i] for i in range(self.descCount())), sep="\n  ")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} {self._kind.name} descriptors>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and (self._kind, self._data) == (other._kind, other._data)

    def __getstate__(self) -> tuple[int, bytes, list[Any] | None]:
        return int(self._kind), bytes(self._data), self._labels and self._labels.copy()

    def __setstate__(self, state: tuple[int, bytes, list[Any] | None]) -> None:
        self._kind, self._data, self._labels, self._tensors = nixl_mem_t(state[0]), bytes(state[1]), state[2], ()


class nixlXferDList(_DList):
    """What a transfer moves: (address, length, device) for each block."""

    __slots__ = ()


class nixlRegDList(_DList):
    """What is registered: (address, length, device, label) for each region. ferry ignores the labels."""

    __slots__ = ()
    _fields = 4
    _layout = "(address, length, device, label)"

    def _pack(self, descs: Sequence[Any]) -> bytes:
        data = _DList._pack(self, descs)
        self._labels = [desc[3] for desc in descs]
        return data

    def __getitem__(self, i: int) -> tuple[Any, ...]:
        return *super().__getitem__(i), encode(self._labels[i], "label") if self._labels else b""

    def trim(self) -> nixlXferDList:
        trimmed = nixlXferDList(self._kind)
        trimmed._data = bytes(self._data)
        return trimmed


def _holds_tensors(descs: Sequence[Any]) -> bool:
    return bool(descs) and not isinstance(descs[0], tuple) and _is_tensor(descs[0])


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def describe(tensor: Any, argument: str) -> tuple[nixl_mem_t, bytes]:
    if not _is_tensor(tensor):
        raise TypeError(f"{argument} holds a {type(tensor).__name__} among its tensors")
    if not tensor.is_contiguous():
        raise ValueError(f"{argument} holds a tensor that is not contiguous")
    if tensor.is_cuda:
        return nixl_mem_t.VRAM_SEG, _DESC.pack(tensor.data_ptr(), tensor.nbytes, tensor.get_device())
    if not tensor.is_cpu:
        raise nixlNotSupportedError(
            f"{argument} holds a tensor on {tensor.device}: ferry moves only CPU and CUDA memory"
        )
    return nixl_mem_t.DRAM_SEG, _DESC.pack(tensor.data_ptr(), tensor.nbytes, 0)


class _Unpickler(pickle.Unpickler):
    """Serialized lists come from peers, and so may name no other class or function."""

    def find_class(self, module: str, name: str) -> type[_DList]:
        if module != __name__ or name not in ("nixlXferDList", "nixlRegDList"):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return nixlXferDList if name == "nixlXferDList" else nixlRegDList


def deserialize(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise ValueError(f"serialized_descs is not from ferry's get_serialized_descs: {error}") from None
