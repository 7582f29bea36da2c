#!/usr/bin/env python3
"""Times each call of the Python interface, on host memory, for ferry and NIXL where installed."""

import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

MANY = 2_000_000


def micros(call: Callable[[], Any], after: Callable[[Any], Any] = lambda _: None) -> float:
    times: list[float] = []
    end = time.perf_counter() + 0.25
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter_ns()
        result = call()
        times.append(time.perf_counter_ns() - start)
        after(result)
        del result
    return float(np.median(times)) / 1e3


def time_calls(api: Any) -> dict[str, float]:
    a, b = (api.nixl_agent(name, api.nixl_agent_config(False, capture_telemetry=True)) for name in "ab")
    memory = np.ones((3, MANY * 16), np.uint8)
    tables = [np.array([(row.ctypes.data + 16 * i, 8, 0) for i in range(MANY)], np.uint64) for row in memory[:2]]
    for agent, row in zip((a, b), memory[:2], strict=True):
        agent.register_memory([(row.ctypes.data, row.nbytes, 0, "")], "DRAM")
    blob, spare = b.get_agent_metadata(), [(memory[2].ctypes.data, 4096, 0, "")]
    a.add_remote_agent(blob)
    tuples = [tuple(row) for row in tables[0].tolist()]
    shuffled, strided = np.random.default_rng(1).permutation(tables[0]), np.array([(*tuples[0], 16, MANY)], np.uint64)
    local, remote = a.prep_xfer_dlist("", tables[0], "DRAM"), a.prep_xfer_dlist("b", tables[1], "DRAM")
    one, many = np.array([5], np.int32), np.random.default_rng(1).permutation(MANY)[:4096].astype(np.int32)
    single, listed = tuples[:1], many.tolist()
    ours, theirs = a.get_xfer_descs(single, "DRAM"), a.get_xfer_descs(tables[1][:1], "DRAM")
    handle, serialized = a.initialize_xfer("WRITE", ours, theirs, "b"), a.get_serialized_descs(ours)

    def finish(_: Any) -> None:
        while a.check_xfer_state(handle) != "DONE":
            b.get_new_notifs()

    def release(made: Any) -> None:
        made.release()

    finish(a.transfer(handle))
    spares = [a.make_prepped_xfer("WRITE", local, one, remote, one)]
    other = a.register_memory([(memory[2].ctypes.data + 8192, 4096, 0, "")], "DRAM")
    return {
        "get_xfer_descs, 1 tuple": micros(lambda: a.get_xfer_descs(single, "DRAM")),
        "get_xfer_descs, 2M tuples": micros(lambda: a.get_xfer_descs(tuples, "DRAM")),
        "get_xfer_descs, 2M rows": micros(lambda: a.get_xfer_descs(tables[0], "DRAM")),
        "prep_xfer_dlist, 2M rows": micros(lambda: a.prep_xfer_dlist("", tables[0], "DRAM"), release),
        "prep_xfer_dlist, 2M rows in no order": micros(lambda: a.prep_xfer_dlist("", shuffled, "DRAM"), release),
        "prep_xfer_dlist, 2M strided": micros(lambda: a.prep_xfer_dlist("", strided, "DRAM"), release),
        "make_prepped_xfer, 1 index": micros(lambda: a.make_prepped_xfer("WRITE", local, one, remote, one), release),
        "make_prepped_xfer, 4096": micros(lambda: a.make_prepped_xfer("WRITE", local, many, remote, many), release),
        "make_prepped_xfer, 4096 in a list": micros(
            lambda: a.make_prepped_xfer("WRITE", local, listed, remote, listed), release
        ),
        "initialize_xfer, 1": micros(lambda: a.initialize_xfer("WRITE", ours, theirs, "b"), release),
        "transfer": micros(lambda: a.transfer(handle), finish),
        "check_xfer_state": micros(lambda: a.check_xfer_state(handle)),
        "get_xfer_telemetry and its 4 fields": micros(lambda: fields(a.get_xfer_telemetry(handle))),
        "release_xfer_handle": micros(
            lambda: a.release_xfer_handle(spares[0]),
            lambda _: spares.__setitem__(0, a.make_prepped_xfer("WRITE", local, one, remote, one)),
        ),
        "send_notif": micros(lambda: a.send_notif("b", b"req-17"), lambda _: b.get_new_notifs()),
        "get_new_notifs, none": micros(a.get_new_notifs),
        "get_new_notifs, 1": micros(b.get_new_notifs, lambda _: a.send_notif("b", b"req-17")),
        "register_memory": micros(lambda: a.register_memory(spare, "DRAM"), a.deregister_memory),
        "deregister_memory": micros(lambda: a.deregister_memory(other), lambda _: a.register_memory(other)),
        "get_agent_metadata": micros(b.get_agent_metadata),
        "add_remote_agent, again": micros(lambda: a.add_remote_agent(blob)),
        "check_remote_metadata": micros(lambda: a.check_remote_metadata("b")),
        "get_serialized_descs": micros(lambda: a.get_serialized_descs(ours)),
        "deserialize_descs": micros(lambda: a.deserialize_descs(serialized)),
    }


def fields(t: Any) -> tuple[int, int, int, int]:
    return t.xferDuration, t.postDuration, t.totalBytes, t.descCount


if __name__ == "__main__":
    os.environ.update(FERRY_LISTEN="127.0.0.1:0", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    modules = {"ferry": "ferry", "nixl": "nixl._api"}
    found = {
        name: time_calls(importlib.import_module(api))
        for name, api in modules.items()
        if importlib.util.find_spec(name)
    }
    print(f"{'µs':40}", *(f"{name:>10}" for name in found))
    for call in next(iter(found.values())):
        print(f"{call:40}", *(f"{times[call]:10.2f}" for times in found.values()))
