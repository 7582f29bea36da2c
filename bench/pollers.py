#!/usr/bin/env python3
"""Compares threads that poll their transfers with threads that wait, between two processes on this host.

Cases take turns, so that noise falls on all alike. The last column is the median share of the waiting rate.
NIXL is measured too if it is installed. Use taskset to choose the cores.
"""

import argparse
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import signal
import statistics
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

ROUTES = {
    "tcp": {"FERRY_BACKENDS": "tcp"},
    "shm": {"FERRY_BACKENDS": "shm"},
    "NIXL tcp": {"UCX_TLS": "tcp,self,cuda_copy"},  # on a host with a GPU, NIXL insists on the last
    "NIXL": {},
}
HOWS = ("wait", "poll", "poll with sleep(0)")


def move(agent: Any, handles: list[Any], how: str, end: float, counts: list[int]) -> None:
    count, sleeps = 0, "sleep" in how
    while time.perf_counter() < end:
        active = [handle for handle in handles if agent.transfer(handle) != "DONE"]
        while active and how == "wait":
            agent.wait_xfer(active.pop())
        while active:
            if sleeps:
                time.sleep(0)
            active = [handle for handle in active if agent.check_xfer_state(handle) != "DONE"]
        count += len(handles)
    counts.append(count)


def serve(pipe: Connection, module: str, route: str, args: argparse.Namespace) -> None:
    os.environ.update(ROUTES[route])
    api = importlib.import_module(module)
    config = api.nixl_agent_config(sync_mode=api.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT)
    agent, memory = api.nixl_agent(str(os.getpid()), config), np.ones((args.threads, args.depth, args.size), np.uint8)
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    owner = pipe.recv()  # the owner of the memory gets nothing, and stays here
    peer, remote = agent.add_remote_agent(owner[0]), agent.get_xfer_descs([(owner[1], args.size, 0)], "DRAM")
    blocks = [[agent.get_xfer_descs([(row.ctypes.data, args.size, 0)], "DRAM") for row in rows] for rows in memory]
    handles = [[agent.initialize_xfer("READ", local, remote, peer) for local in own] for own in blocks]
    while how := pipe.recv():
        counts: list[int] = []
        end = time.perf_counter() + args.seconds
        threads = [threading.Thread(target=move, args=(agent, own, how, end, counts)) for own in handles]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        pipe.send(sum(counts) / args.seconds)


class Pair:
    """An owner and a reader. They are stopped between their turns, since an idle NIXL agent keeps a core busy."""

    def __init__(self, module: str, route: str, args: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        (self.owner, owner_end), (self.reader, reader_end) = context.Pipe(), context.Pipe()
        ends = owner_end, reader_end
        self.processes = [context.Process(target=serve, args=(end, module, route, args)) for end in ends]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()

    def __enter__(self) -> "Pair":
        self.reader.recv()
        self.reader.send(self.owner.recv())
        self.measure("poll")  # connects
        return self

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        for process in self.processes:
            if process.pid:
                os.kill(process.pid, number)

    def measure(self, how: str) -> float:
        self.signal(signal.SIGCONT)
        self.reader.send(how)
        rate = float(self.reader.recv())
        self.signal(signal.SIGSTOP)
        return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--depth", type=int, default=1, help="transfers that each thread has in progress")
    parser.add_argument("--size", type=int, default=256 << 10, help="bytes in a transfer")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each case in each round")
    args = parser.parse_args()
    os.environ.update(FERRY_TIMEOUT="1h", FERRY_LISTEN="127.0.0.1:0", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    engines = {route: "ferry" for route in ROUTES if "NIXL" not in route}
    # ferry can itself be installed under NIXL's name.
    if importlib.util.find_spec("nixl") and "ferry" not in importlib.import_module("nixl._api").nixl_agent.__module__:
        engines |= {route: "nixl._api" for route in ROUTES if "NIXL" in route}
    rates: dict[tuple[str, str], list[float]] = {(r, how): [] for r in engines for how in HOWS["NIXL" in r :]}
    with contextlib.ExitStack() as stack:
        pairs = {route: stack.enter_context(Pair(module, route, args)) for route, module in engines.items()}
        for _ in range(args.rounds):
            for (route, how), seen in rates.items():
                seen.append(pairs[route].measure(how))
    for (route, how), seen in rates.items():
        shares = [rate / waiting for rate, waiting in zip(seen, rates.get((route, "wait"), ()), strict=False)]
        share = f"{statistics.median(shares):6.0%}" if shares else ""
        print(f"{route:9}{how:20}{statistics.median(seen):9.0f} reads/s{share}")


if __name__ == "__main__":
    main()
