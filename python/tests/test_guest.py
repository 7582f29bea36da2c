"""Logs, Ctrl-C, timeouts and exit."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from test_behaviour import Side, pair, until  # noqa: F401
from test_ferry import OWNER, python, stopped  # noqa: F401

import ferry
from ferry import _handles, _lib

LOSES_A_NOTIFICATION = """
import ferry
config = ferry.nixl_agent_config(timeout=0.2)
a, b = ferry.nixl_agent("a", config), ferry.nixl_agent("b", config)
a.add_remote_agent(b.get_agent_metadata())
b.close()
a.send_notif("b", b"lost")
"""


def test_logs_go_through_logging(caplog):
    exec(LOSES_A_NOTIFICATION + "a.close()", {})
    assert any((r.name, r.levelname) == ("ferry", "WARNING") and "not confirmed" in r.message for r in caplog.records)


def test_lines_from_the_exit_reach_a_log_file(tmp_path):
    setup = f"import logging\nlogging.basicConfig(filename='{tmp_path}/log', filemode='w')"
    python(setup + LOSES_A_NOTIFICATION.replace("0.2", "30"))
    assert "WARNING:ferry:notifications were not confirmed" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("stderr", ["broken", "broken, with SIGPIPE fatal", "full"])
def test_a_bad_stderr_does_no_harm(stderr):
    reader, writer = os.pipe()
    if stderr == "full":
        os.set_blocking(writer, False)
        os.write(writer, bytes(1 << 20))
        os.set_blocking(writer, True)
    else:
        os.close(reader)
    setup = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)" * ("fatal" in stderr)
    code = subprocess.run([sys.executable, "-c", setup + LOSES_A_NOTIFICATION], stderr=writer, timeout=60).returncode
    os.close(writer)
    if stderr == "full":
        os.close(reader)
    assert code == 0


CLEAN_UP = """
import atexit, threading, time
def clean_up():
    a.check_xfer_state(h), a.wait_xfer(done), a.cancel_xfer(h), a.release_xfer_handle(h), a.get_new_notifs()
    a.fence_remote_agent(peer), a.deregister_memory(r), a.remove_remote_agent(peer), a.close()
class Owner:
    def __del__(self): clean_up()
def move():
    other = a.initialize_xfer("READ", r.trim(), theirs, peer)
    while True: a.transfer(other), a.wait_xfer(other)
{before}
import ferry, numpy as np
a, memory = ferry.nixl_agent("leaving"), np.zeros({size}, np.uint8)
r = a.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
peer, theirs = a.add_remote_agent({blob!r}), a.get_xfer_descs([({base}, {size}, 0)], "DRAM")
h, done = (a.initialize_xfer("READ", r.trim(), theirs, peer) for _ in range(2))
a.transfer(done), a.wait_xfer(done), a.transfer(h)
{after}
"""
BYE = "a.send_notif(peer, b'bye')"


@pytest.mark.parametrize(
    "before, after",
    [
        (f"atexit.register(lambda: ({BYE}, clean_up()))", ""),
        ("", f"atexit.register(lambda: ({BYE}, clean_up()))"),
        ("", f"owner = Owner(); {BYE}"),
        ("", f"owner = Owner(); owner.cycle = owner, a; {BYE}"),
        ("", f"threading.Thread(target=move, daemon=True).start(); time.sleep(0.05); {BYE}"),
    ],
)
def test_exit_is_quiet_and_delivers(before, after):
    us = Side(1)
    with us.agent as agent:
        blob, base = agent.get_agent_metadata(), us.memory.ctypes.data
        python(CLEAN_UP.format(before=before, after=after, blob=blob, base=base, size=us.memory.nbytes))
        assert agent.get_new_notifs() == {"leaving": [b"bye"]}


def test_clean_up_in_a_collected_cycle_does_not_raise():
    python("""
        import gc, ferry, numpy as np
        class Owner:
            def __del__(self):
                self.agent.deregister_memory(self.descs)
        owner, memory = Owner(), np.zeros(8)
        owner.cycle, owner.agent = owner, ferry.nixl_agent("a")
        owner.descs = owner.agent.register_memory([(memory.ctypes.data, 64, 0, "")], "DRAM")
        del owner
        gc.collect()
    """)


def test_agents_close_together_at_exit():
    source = """
        import ferry
        from ferry import _lifetime
        agents = [ferry.nixl_agent(name) for name in "abc"]
        wait = _lifetime.Lifetime.wait
        _lifetime.Lifetime.wait = lambda self: (print(all(a._life.closing for a in agents)), wait(self))
    """
    assert python(source) == ["True"] * 3


def interrupt(call):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer, began = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call(None)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - began < 2


def time_out(call):
    with pytest.raises(TimeoutError):
        call(0.1)


@pytest.fixture(params=[interrupt, time_out])
def give_up(request):
    return request.param


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def test_giving_up_on_a_peer_that_never_answers(give_up):
    with (
        subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        blob, base = owner.stdout.readline().split()
        us, at = Side(1, timeout=120, secret="a-test-secret-of-some-length"), silent.getsockname()
        agent = us.agent
        agent.add_remote_agent(bytes.fromhex(blob.decode()))
        remote = agent.get_xfer_descs([(int(base), us.memory[0].nbytes, 0)], "DRAM")
        handle = agent.initialize_xfer("READ", us.descs(0), remote, "owner")
        stop(owner)
        try:
            give_up(lambda t: agent.make_connection("owner", timeout=t))
            give_up(lambda t: agent.get_xfer_path(handle, timeout=t))
            give_up(lambda t: agent.estimate_xfer_cost(handle, timeout=t))
            give_up(lambda t: agent.fetch_remote_metadata("other", *at, timeout=t))
            give_up(lambda t: agent.send_local_metadata(*at, timeout=t))
            give_up(lambda t: agent.send_partial_agent_metadata(us.registered, True, (), *at, timeout=t))
            give_up(lambda t: agent.invalidate_local_metadata(*at, timeout=t))
            agent.transfer(handle)
            give_up(lambda t: agent.stream_wait_xfer(handle, 0, timeout=t))
        finally:
            owner.send_signal(signal.SIGCONT)
        assert agent.wait_xfer(handle) == "DONE" and (us.memory[0] == 7).all()
        agent.close()


class Storage: ...


def test_memory_is_kept_until_a_deregistration_succeeds(give_up, stopped):  # noqa: F811
    agent, handle, owner = stopped
    descs, storage = agent.registered, Storage()
    agent._kept[descs._keys()[0]], kept = [storage], weakref.ref(storage)
    del storage
    give_up(lambda t: agent.deregister_memory(descs, timeout=t))
    with pytest.raises(ferry.FerryHeldError):
        agent.deregister_memory(descs, timeout=0)
    assert kept()
    agent.release_xfer_handle(handle, timeout=60)
    agent.deregister_memory(descs)
    assert not kept()


READS_FROM_US = """
blob, base = sys.stdin.readline().split()
ours, theirs = (agent.get_xfer_descs([(at, 4096, 0)], "DRAM") for at in (memory.ctypes.data, int(base)))
handle = agent.initialize_xfer("READ", ours, theirs, agent.add_remote_agent(bytes.fromhex(blob)))
agent.transfer(handle)
print(agent.wait_xfer(handle), flush=True)
sys.stdin.read()
"""


def test_giving_up_on_a_peer_that_maps_our_memory(give_up):
    source = OWNER.replace("sys.stdin.read()", READS_FROM_US)
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        us = Side(1, transports=["shm"], timeout=120)
        peer.stdout.readline()
        peer.stdin.write(f"{us.agent.get_agent_metadata().hex()} {us.memory.ctypes.data}\n".encode())
        peer.stdin.flush()
        assert peer.stdout.readline() == b"DONE\n"
        stop(peer)
        try:
            give_up(lambda t: us.agent.fence_remote_agent("owner", timeout=t))
            give_up(lambda t: us.agent.deregister_memory(us.registered, timeout=t))
        finally:
            peer.send_signal(signal.SIGCONT)
        us.agent.fence_remote_agent("owner")
        us.agent.deregister_memory(us.registered)
        us.agent.close()


def test_giving_up_on_a_backlog_and_on_closing(give_up, stopped):  # noqa: F811
    agent, _, owner = stopped

    def flood(timeout):
        while True:
            agent.send_notif("owner", bytes(1 << 14), timeout=timeout)

    give_up(flood)
    give_up(agent.close)
    owner.send_signal(signal.SIGCONT)
    agent.close()
    with pytest.raises(ferry.FerryError):
        agent.get_agent_metadata()


def test_an_event_lives_until_its_posting_ends(stopped, monkeypatch):  # noqa: F811
    agent, handle, owner = stopped
    agent.cancel_xfer(handle)
    post = _lib.lib.post
    monkeypatch.setattr(_lib.lib, "post", lambda request, _: post(request, None))  # there may be no CUDA

    class Event:
        def __init__(self):
            self.cuda_event = id(self)

    kept = weakref.ref(event := Event())
    agent.transfer(handle, event=event)
    del event
    with pytest.raises(ferry.nixlRepostActiveError):
        agent.transfer(handle, event=Event())
    handle.__del__()  # as if it were collected
    handle._after = None
    _handles.reap_orphans()
    gc.collect()
    assert kept()
    owner.kill()
    until(lambda: _handles.reap_orphans() or gc.collect() < 0 or not kept())


def unaligned(values):
    return np.frombuffer(b"\0" + np.array(values, np.int64).tobytes(), np.int64, offset=1)


INDICES = [
    *(np.array([3, 9], order + code) for order in "<>" for code in np.typecodes["AllInteger"]),
    *(np.array([3, 9], np.dtype(code).newbyteorder("<")) for code in "ilqQ"),
    *(np.array([9, 0, 3], code)[::-2] for code in "hilQ"),
    np.array([(0, 3), (0, 9)], "u1,i4")["f1"],
    np.array([3, 9], object),
    np.ma.array([3, 9]),
    unaligned([3, 9]),
    range(3, 10, 6),
    (3, 9),
    [np.uint64(3), np.int8(9)],
    (np.uint64(3), np.int8(9)),
]


def test_every_kind_of_indices(pair):  # noqa: F811
    us, peer = pair
    local = us.agent.prep_xfer_dlist("", us.tuples(), "DRAM")
    remote = us.agent.prep_xfer_dlist(peer.name, peer.tuples(), "DRAM")

    def moved(picked):
        us.memory[:] = ~peer.memory
        handle = us.agent.make_prepped_xfer("READ", local, picked, remote, picked)
        us.agent.transfer(handle)
        us.agent.wait_xfer(handle)
        return np.flatnonzero((us.memory == peer.memory).all(axis=1)).tolist()

    for picked in INDICES:
        assert moved(picked) == [3, 9], repr(picked)
    assert moved(np.broadcast_to(np.int32(3), 4)) == [3]
    for empty in [], (), range(0), np.array([]), np.array([], "u1"), np.array([], ">i8"):
        assert moved(empty) == []
    for error, words, picked in [
        (ValueError, "too large", np.array([2**64 - 1], np.uint64)),
        (ValueError, "too large", np.array([2**63], ">u8")),
        (ValueError, "too large", [1, 2**70]),
        (ValueError, "shape", np.zeros((2, 2), int)),
        (TypeError, "bool", np.array([True])),
        (TypeError, "object", [None]),
        (TypeError, "flat sequence", [[1], 2]),
        (ferry.nixlInvalidParamError, "-1", np.array([-1], "i1")),
    ]:
        with pytest.raises(error, match=words):
            moved(picked)
