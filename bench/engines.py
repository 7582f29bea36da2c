"""The engines behind one interface, and the settings to try for each."""

import ctypes
import importlib
import importlib.util
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Route:
    local: str = "dram"
    remote: str = "dram"
    one_process: bool = False
    tcp: bool = False
    plaintext: bool = False


ROUTES = {
    "gpu": Route("vram", "vram"),
    "gpu-1proc": Route("vram", "vram", one_process=True),
    "host-gpu": Route("dram", "vram"),
    "gpu-host": Route("vram", "dram"),
    "tcp-gpu": Route("vram", "vram", tcp=True),
    "host": Route(),
    "tcp": Route(tcp=True),
    "tcp-plain": Route(tcp=True, plaintext=True),
}


@dataclass(frozen=True)
class Setting:
    engine: str
    name: str
    env: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)


def settings(route: Route) -> list[Setting]:
    """ferry's defaults, and for the peers each setting that was found to help. The peers' TCP is unencrypted."""
    tcp = {"FERRY_BACKENDS": "tcp", "FERRY_PLAINTEXT": str(route.plaintext)}
    found = [Setting("ferry", "default", tcp if route.tcp else {})]
    gpus = [route.local, route.remote].count("vram")
    unchecked, threads = {"ucx_error_handling_mode": "none"}, {"num_threads": "4"}
    ipc = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
    pooled = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_NUM_TCP_IO_THREADS": "8"}
    pooled |= {f"MC_TCP_MAX_{limit}_PER_PEER": "65535" for limit in ("QUEUED_TRANSFERS", "PENDING_ADMISSIONS")}
    ucx_tcp = {"UCX_TLS": "tcp,cuda_copy"}  # on a host with a GPU, NIXL 1.6 refuses a list without cuda_copy
    if route.tcp and gpus:
        found += [Setting("nixl", "tcp", ucx_tcp)]
    elif route.tcp:
        segments = {**ucx_tcp, "UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}
        found += [Setting("nixl", "tcp", ucx_tcp), Setting("nixl", "threads", segments, threads)]
    elif gpus == 2 and not route.one_process:
        found += [Setting("nixl", "tuned", ipc, unchecked), Setting("nixl", "threads", ipc, threads)]
    elif gpus:
        found += [Setting("nixl", "pipeline", {**ipc, "UCX_RMA_PPLN_ENABLE": "y"}, unchecked)]
    else:
        shm = {"UCX_TLS": "posix,sysv,self,cuda_copy", "UCX_MM_ERROR_HANDLING": "y"}
        found += [Setting("nixl", "default"), Setting("nixl", "shm", shm)]
    if gpus == 2 and not route.tcp:
        found += [Setting("mooncake", "nvlink_intra", {"MC_INTRANODE_NVLINK": "1"})]
    else:
        found += [Setting("mooncake", "tcp", pooled)]
    return [setting for setting in found if importlib.util.find_spec(setting.engine)]


# Starting a transfer returns the function that finishes it.
Start = Callable[[], Callable[[], None]]


class Nixl:
    """NIXL's Python interface, which is also ferry's."""

    overlapping = False

    def __init__(self, setting: Setting) -> None:
        api = importlib.import_module("ferry" if setting.engine == "ferry" else "nixl._api")
        self.label = "ferry Python" if setting.engine == "ferry" else "NIXL"
        # NIXL is quickest without a progress thread, if the target polls.
        self.polls = setting.engine == "nixl" and "num_threads" not in setting.params
        began = time.perf_counter()
        self.agent = api.nixl_agent(str(uuid.uuid4()), api.nixl_agent_config(not self.polls, backends=[]))
        self.agent.create_backend("UCX", setting.params)
        self.start_up = time.perf_counter() - began

    def register(self, kind: str, regions: Array) -> None:
        self.registered = self.agent.register_memory(regions, kind.upper())

    def deregister(self) -> None:
        self.agent.deregister_memory(self.registered)

    def card(self) -> bytes:
        return bytes(self.agent.get_agent_metadata())

    def meet(self, card: bytes) -> Any:
        return self.agent.add_remote_agent(card)

    def forget(self, name: Any) -> None:
        self.agent.remove_remote_agent(name)

    def poll(self) -> None:
        self.agent.get_new_notifs()

    def prepare(
        self,
        op: str,
        route: Route,
        peer: Any,
        pools: list[Array],
        picks: list[Array],
        raw: bool,
        idle: Callable[[], None] | None,
    ) -> Start:
        agent, op, kinds = self.agent, op.upper(), (route.local.upper(), route.remote.upper())
        ours, theirs = (pick.astype(np.int32) for pick in picks)
        if raw:
            rows = pools[0][ours], pools[1][theirs]
        else:
            local, remote = (
                agent.prep_xfer_dlist("", pools[0], kinds[0]),
                agent.prep_xfer_dlist(peer, pools[1], kinds[1]),
            )
            self.last = op, local, remote, picks

        def start() -> Callable[[], None]:
            if raw:
                handle = agent.initialize_xfer(
                    op, agent.get_xfer_descs(rows[0], kinds[0]), agent.get_xfer_descs(rows[1], kinds[1]), peer
                )
            else:
                handle = agent.make_prepped_xfer(op, local, ours, remote, theirs)
            done = agent.transfer(handle) == "DONE"

            def finish() -> None:
                while not done and agent.check_xfer_state(handle) != "DONE":
                    if idle:
                        idle()
                agent.release_xfer_handle(handle)

            return finish

        return start

    def from_c(self) -> Callable[[], int] | None:
        """Returns a function that repeats the latest prepared transfer in loop.c, and gives its nanoseconds."""
        if self.label != "ferry Python" or not shutil.which("cc"):
            return None
        if not hasattr(self, "loop"):
            here, library = (
                Path(__file__).parent,
                Path(str(importlib.import_module("ferry").__file__)).with_name("libferry.so"),
            )
            with tempfile.TemporaryDirectory() as scratch:
                built = f"{scratch}/loop.so"
                subprocess.run(
                    [
                        "cc",
                        "-O2",
                        "-shared",
                        "-fPIC",
                        f"-I{here.parent}/cmd/libferry",
                        "-o",
                        built,
                        here / "loop.c",
                        library,
                    ],
                    check=True,
                )
                self.loop = ctypes.CDLL(built).once
        op, local, remote, (ours, theirs) = self.last
        values = op == "WRITE", local._handle, ours.ctypes.data, remote._handle, theirs.ctypes.data, len(ours)
        self.loop.restype, args = ctypes.c_int64, [ctypes.c_int64(value) for value in values]
        return lambda: int(self.loop(*args))


class Mooncake:
    label, polls = "Mooncake", False
    overlapping = False  # several transfers are in flight, which takes its asynchronous calls

    def __init__(self, setting: Setting) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        began = time.perf_counter()
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", setting.name, ""))
        self.start_up = time.perf_counter() - began

    @staticmethod
    def check(code: int) -> None:
        if code:
            raise RuntimeError(f"Mooncake returned {code}")

    def register(self, kind: str, regions: Array) -> None:
        self.registered = regions[:, 0].tolist()
        self.check(self.engine.batch_register_memory(self.registered, regions[:, 1].tolist()))

    def deregister(self) -> None:
        self.check(self.engine.batch_unregister_memory(self.registered))

    def card(self) -> bytes:
        return f"127.0.0.1:{self.engine.get_rpc_port()}".encode()

    def meet(self, card: bytes) -> Any:
        return card.decode()

    def forget(self, name: Any) -> None:
        pass

    def poll(self) -> None:
        pass

    def prepare(
        self,
        op: str,
        route: Route,
        peer: Any,
        pools: list[Array],
        picks: list[Array],
        raw: bool,
        idle: Callable[[], None] | None,
    ) -> Start:
        ours, theirs = pools[0][picks[0]], pools[1][picks[1]]
        args = peer, ours[:, 0].tolist(), theirs[:, 0].tolist(), ours[:, 1].tolist()
        sync, later = (getattr(self.engine, f"batch_transfer_{how}_{op}") for how in ("sync", "async"))

        def start() -> Callable[[], None]:
            if not self.overlapping:
                return lambda: self.check(sync(*args))
            batch = later(*args)
            return lambda: self.check(self.engine.get_batch_transfer_status([batch]))

        return start

    def from_c(self) -> None:
        return None
