"""What ferry adds to NIXL's interface, and how it shares a process."""

import copy
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from test_behaviour import BLOCK, Side, pair, until  # noqa: F401

import ferry
from ferry import _errors, _lib

HEADER = (Path(__file__).parents[2] / "cmd/libferry/ferry.h").read_text()

OWNER = """
import sys, numpy as np, ferry
agent, memory = ferry.nixl_agent("owner"), np.full(1 << 20, 7, np.uint8)
agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
print(agent.get_agent_metadata().hex(), memory.ctypes.data, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def stopped():
    """An agent, a transfer that cannot end because its peer is stopped, and the peer."""
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        blob, base = owner.stdout.readline().split()
        us = Side(1, transports=["tcp"], timeout=120)
        us.agent.add_remote_agent(bytes.fromhex(blob.decode()))
        remote = us.agent.get_xfer_descs([(int(base), BLOCK, 0)], "dram")
        handle = us.agent.initialize_xfer("read", us.descs(0), remote, "owner")
        us.agent.transfer(handle)
        assert us.agent.wait_xfer(handle) == "DONE" and (us.memory[0] == 7).all()
        owner.send_signal(signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        assert us.agent.transfer(handle) == "PROC"
        us.agent.registered = us.registered
        yield us.agent, handle, owner
        owner.kill()
        us.agent.close()


def test_cancel_and_deadline(stopped):
    agent, handle, _ = stopped
    assert agent.wait_xfer(handle, timeout=0.01) == "PROC"
    with pytest.raises(ferry.nixlRepostActiveError):
        agent.transfer(handle)
    agent.cancel_xfer(handle)
    with pytest.raises(ferry.nixlCancelledError):
        agent.check_xfer_state(handle)
    agent.transfer(handle, timeout=0.05)
    with pytest.raises(TimeoutError, match="own limit of 50ms"):
        agent.wait_xfer(handle)
    agent.transfer(handle, timeout=0)
    agent.release_xfer_handle(handle)
    with pytest.raises(ferry.nixlInvalidParamError, match="released"):
        agent.check_xfer_state(handle)


def test_waits_release_the_gil_and_obey_ctrl_c(stopped):
    agent, handle, _ = stopped
    for wait in (lambda: agent.wait_xfer(handle), agent.wait_notifs):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(TimeoutError):
        agent.wait_notifs(timeout=0.01)


def test_a_dead_peer(stopped):
    agent, handle, owner = stopped
    owner.kill()
    for wait in (lambda: agent.wait_xfer(handle), agent.wait_notifs):
        with pytest.raises(ferry.nixlRemoteDisconnectError, match="owner"):
            wait()
    assert [event.kind for event in agent.get_events()] == ["peer up", "peer down"]


def test_the_path_and_strict_mode(pair, monkeypatch, tmp_path):  # noqa: F811
    us, peer = pair
    handle = us.agent.initialize_xfer("WRITE", us.descs(0), peer.descs(0), peer.name)
    assert us.agent.get_xfer_path(handle) == (
        "shm",
        "memcpy within the process",
        "the fastest route for this memory",
        False,
    )

    monkeypatch.setenv("FERRY_SOCKET_DIR", str(tmp_path))
    hidden = Side(3)
    next(tmp_path.iterdir()).unlink()
    us.agent.add_remote_agent(hidden.agent.get_agent_metadata())
    handle = us.agent.initialize_xfer("WRITE", us.descs(0), hidden.descs(0), hidden.name)
    assert us.agent.get_xfer_path(handle).fallback
    with pytest.raises(ferry.nixlNotAllowedError, match="FERRY_SOCKET_DIR"):
        us.agent.transfer(handle, strict=True)
        us.agent.wait_xfer(handle)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i8"])
@pytest.mark.parametrize("count", [2, 5000])
def test_indices_of_any_integer_type(pair, dtype, count):  # noqa: F811
    us, peer = pair
    local, remote = (
        us.agent.prep_xfer_dlist("", us.tuples(), "DRAM"),
        us.agent.prep_xfer_dlist(peer.name, peer.tuples(), "DRAM"),
    )
    picked = np.resize(np.array([3, 0, 9, 0], dtype), 2 * count).astype(dtype)[::2]
    handle = us.agent.make_prepped_xfer("READ", local, picked, remote, picked)
    us.agent.transfer(handle)
    us.agent.wait_xfer(handle)
    assert np.flatnonzero((us.memory == peer.memory).all(axis=1)).tolist() == [3, 9]


def test_bad_arguments_are_named(pair):  # noqa: F811
    us, peer = pair
    agent = us.agent
    local, remote = agent.prep_xfer_dlist("", us.descs(0)), agent.prep_xfer_dlist(peer.name, peer.descs(0))
    handle = agent.make_prepped_xfer("READ", local, [0], remote, [0])
    for error, words, call in [
        (TypeError, "descs must hold tuples", lambda: agent.get_xfer_descs([(1, 2, 0), (1, 2)], "DRAM")),
        (TypeError, "descs must hold tuples", lambda: agent.get_xfer_descs([(1, -2, 0)], "DRAM")),
        (TypeError, "descs is a nixlRegDList", lambda: agent.get_xfer_descs(us.registered)),
        (TypeError, "reg_list must hold tuples", lambda: agent.register_memory([(1, 2, 0)], "DRAM")),
        (ValueError, "mem_type is needed", lambda: agent.get_xfer_descs([(1, 2, 0)])),
        (
            ValueError,
            r"xfer_list has the shape \(2, 4\)",
            lambda: agent.prep_xfer_dlist("", np.ones((2, 4), int), "DRAM"),
        ),
        (TypeError, "xfer_list holds float64", lambda: agent.prep_xfer_dlist("", np.ones((2, 3)), "DRAM")),
        (TypeError, "local_indices holds float64", lambda: agent.make_prepped_xfer("READ", local, [0.5], remote, [0])),
        (ValueError, "remote_indices has the shape", lambda: agent.make_prepped_xfer("READ", local, [0], remote, 0)),
        (TypeError, "remote_xfer_side must be", lambda: agent.make_prepped_xfer("READ", local, [0], handle, [0])),
        (TypeError, "handle must be", lambda: agent.transfer(local)),
        (TypeError, "stream must be", lambda: agent.transfer(handle, stream="default")),
        (TypeError, "notif_msg must be", lambda: agent.send_notif(peer.name, 17)),
        (TypeError, "notif_msg must be", lambda: agent.make_prepped_xfer("READ", local, [0], remote, [0], 17)),
        (ValueError, "remote_agent_name must not", lambda: agent.send_notif(peer.name + "\0x", b"")),
        (ValueError, "serialized_descs", lambda: agent.deserialize_descs(pickle.dumps(os.getpid))),
        (ferry.nixlNotSupportedError, "FILE", lambda: agent.register_memory([(0, 1, 3, "")], "FILE")),
        (ferry.nixlNotSupportedError, "POSIX", lambda: agent.create_backend("POSIX")),
        (ferry.nixlNotSupportedError, "memory views", lambda: agent.prep_mem_view(us.descs(0))),
        (ferry.nixlInvalidParamError, "rdma", lambda: Side(1, transports=["rdma"])),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_giving_things_up_in_any_order(pair):  # noqa: F811
    us, peer = pair
    handle = us.agent.initialize_xfer("WRITE", us.descs(0), peer.descs(0), peer.name, b"sent")
    us.agent.transfer(handle)
    del handle  # it still lands
    gc.collect()
    assert peer.agent.wait_notifs() == {us.name: [b"sent"]}

    handle = us.agent.initialize_xfer("WRITE", us.descs(1), peer.descs(1), peer.name)
    before = peer.memory.copy()
    peer.agent.deregister_memory(peer.registered)
    with pytest.raises(ferry.nixlNotFoundError, match="stale"):
        us.agent.transfer(handle)
        us.agent.wait_xfer(handle)
    np.testing.assert_array_equal(peer.memory, before)
    peer.agent.close()
    until(lambda: not us.agent.check_remote_metadata(peer.name))
    us.agent.close()
    handle.release()


def python(source, *flags):
    done = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_forking():
    first, second, third = python(
        """
        import os, sys, ferry

        def in_child(work):
            if not (pid := os.fork()):
                try:
                    print(work())
                except ferry.nixlNotAllowedError as error:
                    print(error)
                sys.exit()  # with its finalizers
            assert os.waitpid(pid, 0)[1] == 0

        in_child(lambda: ferry.nixl_agent("child").name)
        agent = ferry.nixl_agent("parent")
        kept = agent.prep_xfer_dlist("", [], "DRAM")
        in_child(agent.get_agent_metadata)
        agent.send_notif("parent", b"unharmed")
        print(agent.wait_notifs())
        """,
        "-Wignore::DeprecationWarning",
    )
    assert first == "child" and "forked after an agent was made" in second and "unharmed" in third


def test_faulthandler_sees_no_fault_of_ours():
    (error,) = python(
        """
        import ctypes, faulthandler, mmap, sys, ferry
        agent, page = ferry.nixl_agent("a"), mmap.mmap(-1, 4096)
        faulthandler.enable()
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, 0)  # as CUDA reserves its addresses
        try:
            agent.register_memory([(address, 4096, 0, "")], "DRAM")
        except ferry.nixlInvalidParamError as error:
            print(error)
        assert "torch" not in sys.modules
        """
    )
    assert "register it as VRAM" in error


def test_the_binding_matches_the_header():
    assert [(name, -1 - i) for i, name in enumerate(_errors.BY_NAME)] == [
        (name, int(code)) for name, code in re.findall(r"FERRY_ERR_(\w+) = (-\d+)", HEADER)
    ]
    letters = {"int": "i", "void": "i", "double": "d"}
    for name, signature in _lib.SIGNATURES.items():
        result, arguments = re.search(rf"^([\w *]+?) ?ferry_{name}\(([^)]*)\);", HEADER, re.M).groups()
        types = [result, *(argument.strip() for argument in arguments.split(",") if argument != "void")]
        declared = "".join("p" if "*" in each else letters.get(each.split()[0], "q") for each in types)
        assert re.sub("[bx]", "pq", signature) == declared.replace("p", "q", name == "error"), name


def test_a_list_built_one_by_one_works_and_shares_nothing():
    memory = np.zeros((3, 64), np.uint8)
    with ferry.nixl_agent("builder") as agent:
        descs = agent.get_reg_descs([], "DRAM")
        for i, row in enumerate(memory[:2]):
            descs.append((row.ctypes.data, 64, 0, str(i)))
        trimmed, copied = descs.trim(), copy.copy(descs)
        descs[0] = (memory[2].ctypes.data, 64, 0, "2")
        assert (trimmed[0], copied[0]) == ((memory.ctypes.data, 64, 0), (memory.ctypes.data, 64, 0, b"0"))
        agent.register_memory(descs)
        assert agent.check_remote_metadata("builder", descs.trim())
        agent.deregister_memory(descs)
        assert not agent.check_remote_metadata("builder", descs.trim())
