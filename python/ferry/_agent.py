"""The agent. Each method is one call into libferry, where all the logic is."""

import ctypes
import json
import logging
import pickle
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from . import _descs, _log
from ._calls import blocking, slices
from ._config import DEFAULT_COMM_PORT, nixl_agent_config
from ._descs import OPERATIONS, choose, indices, nixlRegDList, nixlXferDList
from ._errors import FerryError, FerryHeldError, FerryTimeoutError, NoSuchBackend, nixlNotSupportedError
from ._handles import Event, Path, nixl_prepped_dlist_handle, nixl_xfer_handle, nixlXferTelemetry, reap_orphans
from ._lib import check, encode, failure, fetch, lib, name, take_bytes
from ._lifetime import Lifetime

Name = str | bytes
Backends = Sequence[str]
Notifs = dict[str, list[bytes]]

_BACKEND = "UCX"
_STATES = ("DONE", "PROC")
_OPTIONS = struct.Struct("QPNdP")
_TELEMETRY = struct.Struct("6q")
_NOTIF = struct.Struct("PPN")
# What the quick way raises for an argument that has to be converted, or is wrong.
_UNUSUAL = (AttributeError, BufferError, KeyError, OverflowError, TypeError, ValueError)


def _cuda(value: Any, attribute: str, argument: str) -> int:
    handle = getattr(value, attribute, value)
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"{argument} must be a torch.cuda.{argument.title()} or a raw handle, not {value!r}")
    return handle


def _address(ip_addr: str, port: int) -> bytes:
    return name(f"[{ip_addr.strip('[]')}]:{port}" if ":" in ip_addr else ip_addr and f"{ip_addr}:{port}", "ip_addr")


def _wrong(handle: object, kind: str, argument: str) -> NoReturn:
    raise TypeError(f"{argument} must be a {kind}, not {type(handle).__name__}") from None


def _request(handle: nixl_xfer_handle, argument: str = "handle") -> int:
    try:
        return handle._request
    except AttributeError:
        _wrong(handle, "nixl_xfer_handle", argument)


def _list(handle: nixl_prepped_dlist_handle, argument: str) -> int:
    return (
        handle._list
        if isinstance(handle, nixl_prepped_dlist_handle)
        else _wrong(handle, "nixl_prepped_dlist_handle", argument)
    )


class nixl_agent:
    """One end of ferry's transfers, with NIXL's interface. Every method is safe from any thread.

    The backend "UCX" means the best path, so the arguments that name backends change nothing.

    A method that may wait obeys Ctrl-C, and takes a timeout in seconds. Without one, the agent's own applies.
    """

    def __init__(self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False):
        if not agent_name:
            raise ValueError("agent_name must not be empty")
        config = nixl_conf or nixl_agent_config()
        _log.start()
        self._id = check(lib.agent_new(name(agent_name, "agent_name"), config._settings()))
        self._life = Lifetime(self, self._id)
        self._kept = self._life.kept
        self._reported: set[int] = set()
        self._lock = threading.RLock()
        self.name = agent_name
        self.notifs: Notifs = {}
        self.backends: dict[str, int] = {}
        self.plugin_list = [_BACKEND]
        for backend in [_BACKEND] if config.backends is None else config.backends:
            try:
                self.create_backend(backend)
            except NoSuchBackend as error:
                _log.log(logging.WARNING, str(error))

    def close(self, timeout: float | None = None) -> None:
        """Ends the agent now, rather than when it is collected or the interpreter exits.

        After a timeout or Ctrl-C it goes on closing, and its memory is still in use: call again.
        """
        self._life.requested = True
        self._life.close(timeout)
        reap_orphans()

    def _clean_up(
        self,
        function: Callable[..., int],
        handle: int,
        *args: object,
        timeout: float | None,
        on_success: Callable[[], None] = lambda: None,
    ) -> None:
        """Is blocking, for a function whose work is done by closing the agent as well."""
        try:
            blocking(function, handle, *args, timeout=timeout, on_success=on_success)
        except FerryError:
            if not self._life.closing:
                raise
            self._life.wait(timeout)
            if self._life.held and self._life.requested and function in (lib.deregister, lib.fence):
                raise FerryHeldError(self._life.held) from None

    def _raise(self, code: int, level: int) -> None:
        """Only logs the error if the agent was closed, by the collector or the exit, before its owner's __del__."""
        error = failure(code)
        if not self._life.closing or self._life.requested:
            raise error
        _log.log(level, f"the agent closed before this call: {error}")

    def _failed(self, request: int, code: int, level: int = logging.DEBUG) -> str:
        """Raises as _raise does, and also the second time, so that a loop that polls for "DONE" ends."""
        if request in self._reported:
            raise failure(code)
        self._raise(code, level)
        self._reported.add(request)
        return "ERR"

    def __enter__(self) -> "nixl_agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Backends

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        if backend != _BACKEND:
            raise NoSuchBackend(f'backend {backend!r} is not supported: ferry has only "UCX", meaning the best path')
        self.backends[backend] = self._id

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return ["DRAM_SEG", "VRAM_SEG"] if backend == _BACKEND else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {}

    get_backend_mem_types = get_plugin_mem_types
    get_backend_params = get_plugin_params

    # Descriptors and memory

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        """Takes (address, length, device) tuples, an Nx3 array, or one or more tensors."""
        return nixlXferDList._of(descs, mem_type, "descs")

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        """Takes (address, length, device, label) tuples, an Nx3 array, or one or more tensors."""
        return nixlRegDList._of(descs, mem_type, "descs")

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return _descs.deserialize(serialized_descs)

    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: Backends = ()) -> nixlRegDList:
        """Takes what get_reg_descs does. Tensors are kept alive until they are deregistered."""
        descs = nixlRegDList._of(reg_list, mem_type, "reg_list")
        check(lib.register(self._id, *descs._array(), None))
        with self._lock:
            for tensor in descs._tensors:
                self._kept.setdefault(_descs.describe(tensor, "reg_list"), []).append(tensor.untyped_storage())
        return descs

    def deregister_memory(self, dereg_list: Any, backends: Backends = (), *, timeout: float | None = None) -> None:
        """Returns once nothing can touch the memory, or raises FerryHeldError naming who still can.

        After that error or Ctrl-C, keep the memory and call again. Tensors stay alive meanwhile.
        """
        descs = nixlRegDList._of(dereg_list, None, "dereg_list")
        self._clean_up(lib.deregister, self._id, *descs._array(), timeout=timeout, on_success=lambda: self._drop(descs))

    def _drop(self, descs: nixlRegDList) -> None:
        descs._tensors = ()
        with self._lock:
            for key in descs._keys() if self._kept else ():
                if others := self._kept.pop(key, [])[1:]:
                    self._kept[key] = others

    # Metadata and peers

    def get_agent_metadata(self) -> bytes:
        """Whoever has it can read and write this agent's registered memory."""
        return fetch(lib.get_metadata, self._id)

    def get_partial_agent_metadata(self, descs: Any, inc_conn_info: bool = False, backends: Backends = ()) -> bytes:
        """It always includes what is needed to connect."""
        return fetch(lib.get_partial_metadata, self._id, *nixlRegDList._of(descs, None, "descs")._array())

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Returns the peer's name. Newer metadata updates a peer without disturbing its transfers."""
        metadata = encode(metadata, "metadata")
        return fetch(lib.load_metadata, self._id, metadata)

    def remove_remote_agent(self, agent: Name, *, timeout: float | None = None) -> bool:
        """Returns whether there was such a peer. Its transfers in progress fail."""
        try:
            blocking(lib.invalidate_metadata, self._id, name(agent, "agent"), timeout=timeout)
        except FerryTimeoutError:
            raise
        except FerryError:
            return False
        return True

    def check_remote_metadata(self, agent: Name, descs: nixlXferDList | None = None) -> bool:
        array = (0, None, 0) if descs is None else nixlXferDList._of(descs, None, "descs")._array()
        return not lib.check_metadata(self._id, name(agent, "agent"), *array)

    def make_connection(self, remote_agent: Name, backends: Backends = (), *, timeout: float | None = None) -> None:
        blocking(lib.connect, self._id, name(remote_agent, "remote_agent"), timeout=timeout)

    def fence_remote_agent(self, remote_agent: Name, timeout: float | None = None) -> None:
        """Once it returns, nothing that the peer has posted so far can touch this agent's memory."""
        self._clean_up(lib.fence, self._id, name(remote_agent, "remote_agent"), timeout=timeout)

    def get_events(self) -> list[Event]:
        events = json.loads(fetch(lib.get_events, self._id))
        return [Event(e["peer"], e["kind"], e["error"], e["count"]) for e in events]

    # Discovery: through a peer's listener, or with no ip_addr through etcd. Each call returns when it is done.

    def send_local_metadata(
        self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, *, timeout: float | None = None
    ) -> None:
        blocking(lib.send_metadata, self._id, _address(ip_addr, port), timeout=timeout)

    def send_partial_agent_metadata(
        self,
        descs: Any,
        inc_conn_info: bool = False,
        backends: Backends = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
        *,
        timeout: float | None = None,
    ) -> None:
        array = nixlRegDList._of(descs, None, "descs")._array()
        blocking(
            lib.send_partial_metadata, self._id, *array, _address(ip_addr, port), name(label, "label"), timeout=timeout
        )

    def fetch_remote_metadata(
        self,
        remote_agent: Name,
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
        *,
        timeout: float | None = None,
    ) -> None:
        peer = name(remote_agent, "remote_agent")
        blocking(lib.fetch_metadata, self._id, peer, _address(ip_addr, port), name(label, "label"), timeout=timeout)

    def invalidate_local_metadata(
        self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, *, timeout: float | None = None
    ) -> None:
        self._clean_up(lib.withdraw_metadata, self._id, _address(ip_addr, port), timeout=timeout)

    # Transfers

    def prep_xfer_dlist(
        self, agent_name: Name, xfer_list: Any, mem_type: str | None = None, backends: Backends = ()
    ) -> nixl_prepped_dlist_handle:
        """Takes what get_xfer_descs does, or an Nx5 array of (address, length, device, stride, count).

        The name "" or "NIXL_INIT_AGENT" prepares the local side.
        """
        peer = None if agent_name == "NIXL_INIT_AGENT" else name(agent_name, "agent_name")
        if isinstance(xfer_list, np.ndarray):
            prepare, width = (lib.prepare_strided, 5) if xfer_list.shape[1:] == (5,) else (lib.prepare, 3)
            kind, rows = _descs.kind_of(mem_type, "xfer_list"), _descs.integers(xfer_list, "xfer_list", width)
            return nixl_prepped_dlist_handle(self, prepare(self._id, peer, kind, rows, len(rows)))
        descs = nixlXferDList._of(xfer_list, mem_type, "xfer_list")
        return nixl_prepped_dlist_handle(self, lib.prepare(self._id, peer, *descs._array()))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Name = b"",
        backends: Backends = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """Indices are a sequence of integers, or an array of any integer type and layout."""
        try:
            op, local, remote = OPERATIONS[operation], local_xfer_side._list, remote_xfer_side._list
            handle = lib.make_request(op, local, local_indices, remote, remote_indices, notif_msg)
        except _UNUSUAL:
            handle = lib.make_request(
                choose(OPERATIONS, operation, "operation"),
                _list(local_xfer_side, "local_xfer_side"),
                indices(local_indices, "local_indices"),
                _list(remote_xfer_side, "remote_xfer_side"),
                indices(remote_indices, "remote_indices"),
                encode(notif_msg, "notif_msg"),
            )
        return nixl_xfer_handle(self, handle)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Name,
        notif_msg: Name = b"",
        backends: Backends = (),
    ) -> nixl_xfer_handle:
        op = OPERATIONS[operation] if operation in OPERATIONS else choose(OPERATIONS, operation, "operation")
        a = local_descs if type(local_descs) is nixlXferDList else nixlXferDList._of(local_descs, None, "local_descs")
        b = (
            remote_descs
            if type(remote_descs) is nixlXferDList
            else nixlXferDList._of(remote_descs, None, "remote_descs")
        )
        handle = lib.create_request(
            self._id, op, a._kind, a._data, len(a._data) // 24, b._kind, b._data, len(b._data) // 24,
            name(remote_agent, "remote_agent"), notif_msg and encode(notif_msg, "notif_msg") or None,
        )  # fmt: skip
        return nixl_xfer_handle(self, handle)

    def transfer(
        self,
        handle: nixl_xfer_handle,
        notif_msg: Name = b"",
        *,
        timeout: float | None = None,
        strict: bool = False,
        stream: Any = None,
        event: Any = None,
    ) -> str:
        """Posts a transfer, and returns "DONE" or "PROC". All options but event hold for later postings too.

        It fails unless it ends within timeout seconds, or with strict, if it would fall back to a
        slower path. It starts after the work now queued on a CUDA stream, or after an event.
        The handle keeps that stream or event alive.
        """
        options, request, source = None, _request(handle), event if stream is None else stream
        if notif_msg or timeout is not None or strict or source is not None:
            msg, after = encode(notif_msg or b"", "notif_msg"), 0
            if stream is not None and event is not None:
                raise ValueError("give stream or event, not both")
            elif stream is not None:
                after = _cuda(stream, "cuda_stream", "stream")
            elif event is not None:
                after = _cuda(event, "cuda_event", "event")
            given = bool(msg) | (timeout is not None) << 1 | bool(strict) << 2
            given |= (stream is not None) << 3 | (event is not None) << 4
            address = ctypes.c_size_t.from_buffer(ctypes.c_char_p(msg)).value
            options = _OPTIONS.pack(given, address, len(msg), timeout or 0, after)
        if source is not None:
            reap_orphans()
            handle._after = {**(handle._after or {}), after: source}  # if the post fails, either may apply
        if (state := lib.post(request, options)) < 0:
            return self._failed(request, state, logging.WARNING)
        if source is not None:
            handle._after = {after: source}
        return _STATES[state]

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Returns "DONE" or "PROC", or raises the transfer's error."""
        if (state := lib.status(_request(handle))) < 0:
            return self._failed(handle._request, state)
        return _STATES[state]

    def wait_xfer(self, handle: nixl_xfer_handle, timeout: float | None = None) -> str:
        """Is check_xfer_state, after waiting up to timeout seconds for the transfer to end."""
        for seconds in slices(timeout):
            if (state := lib.wait(_request(handle), seconds)) <= 0:
                return self._failed(handle._request, state) if state else "DONE"
        return "PROC"

    def cancel_xfer(self, handle: nixl_xfer_handle, timeout: float | None = None) -> None:
        """Returns once the transfer no longer touches local memory. It raises if bytes may still land at the peer.

        After a timeout or Ctrl-C the transfer is still being cancelled, and its memory in use: call again.
        """
        self._clean_up(lib.cancel, _request(handle), timeout=timeout)

    def stream_wait_xfer(self, handle: nixl_xfer_handle, stream: Any, timeout: float | None = None) -> None:
        """Orders later work on a CUDA stream after the transfer, whether or not that succeeds.

        It blocks until the GPU has been given the copies, or the transfer has ended. After a
        timeout or Ctrl-C the transfer goes on, and the stream is not ordered.
        """
        request, raw = _request(handle), _cuda(stream, "cuda_stream", "stream")
        for seconds in slices(timeout):
            if not check(lib.stream_wait_for(request, raw, seconds)):
                return
        raise FerryTimeoutError(f"the transfer has neither reached the GPU nor ended after {timeout} s")

    def get_xfer_path(self, handle: nixl_xfer_handle, timeout: float | None = None) -> Path:
        blocking(lib.get_path, _request(handle), out := bytearray(16), timeout=timeout)
        return Path(**json.loads(take_bytes(out)))

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return _BACKEND

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        check(lib.get_telemetry(_request(handle), t := bytearray(48)))
        start, post, duration, size, descs, _ = _TELEMETRY.unpack(t)
        return tuple.__new__(nixlXferTelemetry, (start // 1000, -(-post // 1000), -(-duration // 1000), size, descs))

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle, *, timeout: float | None = None) -> tuple[int, int, str]:
        """Returns microseconds, a margin of error, and the method."""
        micros = -(-blocking(lib.estimate, _request(req_handle, "req_handle"), timeout=timeout) // 1000)
        return micros, micros // 2, "ANALYTICAL_BACKEND"

    def release_xfer_handle(
        self, handle: nixl_xfer_handle | nixl_prepped_dlist_handle, *, timeout: float | None = None
    ) -> None:
        handle.release(timeout)

    release_dlist_handle = release_xfer_handle

    # Notifications

    def send_notif(
        self, remote_agent_name: Name, notif_msg: Name, backend: str | None = None, *, timeout: float | None = None
    ) -> None:
        """It waits only behind 4 MiB of unconfirmed notifications. After a timeout, nothing has been sent."""
        msg, peer = encode(notif_msg, "notif_msg"), name(remote_agent_name, "remote_agent_name")
        if (code := lib.try_notify(self._id, peer, msg)) > 0:
            blocking(lib.notify, self._id, peer, msg, timeout=timeout)
        elif code:
            self._raise(code, logging.WARNING)

    def _take_notifs(self, into: Notifs, seconds: float) -> Notifs:
        if (count := lib.get_notifs(self._id, seconds, out := bytearray(8))) < 0:
            if seconds:
                raise failure(count)
            self._raise(count, logging.DEBUG)
        elif count:
            array = int.from_bytes(out, sys.byteorder)
            for sender, msg, size in _NOTIF.iter_unpack(ctypes.string_at(array, count * _NOTIF.size)):
                peer = ctypes.string_at(sender).decode(errors="surrogateescape")
                into.setdefault(peer, []).append(ctypes.string_at(msg, size))
            lib.free(array)
        return into

    def get_new_notifs(self, backends: Backends = ()) -> Notifs:
        return self._take_notifs({}, 0)

    def wait_notifs(self, timeout: float | None = None) -> Notifs:
        """Is get_new_notifs, after waiting for one. Each peer that dies raises nixlRemoteDisconnectError once."""
        for seconds in slices(timeout):
            if notifs := self._take_notifs({}, seconds):
                return notifs
        raise FerryTimeoutError(f"no notification in {timeout} s")

    def update_notifs(self, backends: Backends = ()) -> Notifs:
        """Adds new notifications to self.notifs, and returns that."""
        with self._lock:
            return self._take_notifs(self.notifs, 0)

    def check_remote_xfer_done(
        self, remote_agent_name: Name, lookup_tag: Name, backends: Backends = (), tag_is_prefix: bool = True
    ) -> bool:
        """Takes the peer's first notification that has the tag out of self.notifs."""
        sender = name(remote_agent_name, "remote_agent_name").decode(errors="surrogateescape")
        tag = encode(lookup_tag, "lookup_tag")
        with self._lock:
            messages = self.update_notifs().get(sender, [])
            for i, msg in enumerate(messages):
                if msg.startswith(tag) if tag_is_prefix else tag in msg:
                    del messages[i]
                    return True
        return False

    # What ferry lacks

    def query_memory(self, *args: object, **kwargs: object) -> NoReturn:
        raise nixlNotSupportedError("ferry has no storage backends, and no memory views for device-side transfers")

    prep_mem_view = release_mem_view = get_remote_descs = query_memory
