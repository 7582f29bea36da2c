"""ferry as a guest in a process: signal handlers, forks and the dynamic linker.

Each scenario runs in a process of its own, as `python test_process.py SCENARIO ARGUMENTS`.
"""

import contextlib
import ctypes
import errno
import faulthandler
import itertools
import mmap
import os
import platform
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import ferry

LIBC = ctypes.CDLL(None, use_errno=True)
SIZE = 1 << 20


@contextlib.contextmanager
def start(scenario, *arguments, **env):
    command = [sys.executable, "-Wignore::DeprecationWarning", __file__, scenario.__name__, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env={**os.environ, **env}, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run(scenario, *arguments, **env):
    with start(scenario, *arguments, **env) as process:
        assert process.wait(120) == 0


def new_agent(name, transport, **settings):
    return ferry.nixl_agent(name, ferry.nixl_agent_config(transports=[transport], **settings))


def move(agent, op, local, remote, peer, block=1024, count=256, stride=2048):
    lists = (
        agent.get_xfer_descs([(at + i * stride, block, 0) for i in range(count)], "DRAM") for at in (local, remote)
    )
    handle = agent.initialize_xfer(op, *lists, peer)
    try:
        agent.transfer(handle)
        agent.wait_xfer(handle)
    finally:
        handle.release()


# Bad memory

FLAWS = ["readonly", "truncated", "none", "unmapped"]
SHAPES = [(64, 1, 0), (64, 4, 2048), (1024, 256, 2048), (16384, 32, 32768), (SIZE, 1, 0)]


def handlers():
    def of(number):
        action = ctypes.create_string_buffer(256)
        assert LIBC.sigaction(number, None, action) == 0
        return action.raw[:8]

    return of(signal.SIGSEGV), of(signal.SIGBUS)


def deny_process_vm():
    """Installs a seccomp filter like a container's."""
    *denied, seccomp = {"x86_64": (310, 311, 317), "aarch64": (270, 271, 277)}[platform.machine()]
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [(load_number, 0, 0, 0)]
    for call in denied:
        steps += [(jump_if_equal, 0, 1, call), (answer, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((answer, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_filter, all_threads = 38, 1, 1
    assert LIBC.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert LIBC.syscall(seccomp, set_filter, all_threads, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


class Side:
    """An agent with good memory, and memory with each flaw. `handler` is who takes its faults."""

    def __init__(self, name, transport, handler):
        if handler == "before":
            faulthandler.enable()
        self.agent, self.kept, self.at = new_agent(name, transport), [], {}
        for flaw in ["good", *FLAWS]:
            self.add(flaw)
        self.good = self.kept[0]
        self.good[:] = np.random.default_rng().integers(256, size=SIZE)
        if handler in ("after", "seccomp", "disabled"):
            faulthandler.enable()
        if handler == "disabled":
            faulthandler.disable()
        if handler == "seccomp":
            deny_process_vm()
        if handler == "sigbus":
            signal.signal(signal.SIGBUS, signal.SIG_DFL)
        self.handlers = handlers()

    def add(self, flaw):
        with tempfile.TemporaryFile() as file:
            file.truncate(SIZE)
            if flaw == "unmapped":  # far from where the kernel would put the next mapping
                LIBC.mmap.restype = ctypes.c_void_p
                hint = ctypes.c_void_p((1 << 37) + len(self.agent.name) * 2 * SIZE)
                at = LIBC.mmap(hint, SIZE, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            else:
                self.kept.append(np.memmap(file, np.uint8, "r" if flaw == "readonly" else "r+", shape=SIZE))
                at = self.kept[-1].ctypes.data
            self.at[flaw] = at
            self.agent.register_memory([(at, SIZE, 0, "")], "DRAM")
            if flaw == "truncated":
                file.truncate(0)
            elif flaw == "none":
                assert LIBC.mprotect(ctypes.c_void_p(at), SIZE, 0) == 0
            elif flaw == "unmapped":
                assert LIBC.munmap(ctypes.c_void_p(at), SIZE) == 0


def own_bad_memory(transport, handler):
    side = Side("owner", transport, handler)
    print(side.agent.get_agent_metadata().hex(), *side.at.values(), flush=True)
    sys.stdin.read()
    assert handlers() == side.handlers


def use_bad_memory(transport, handler, where):
    with contextlib.ExitStack() as stack:
        if where == "apart":
            owner = stack.enter_context(start(own_bad_memory, transport, handler))
            metadata, *addresses = owner.stdout.readline().split()
        us = Side("us", transport, handler)
        if where == "together":
            other = Side("owner", transport, "never")
            metadata, addresses = other.agent.get_agent_metadata().hex(), other.at.values()
        theirs = dict(zip(us.at, map(int, addresses), strict=True))
        us.agent.add_remote_agent(bytes.fromhex(metadata))

        for flaw, op, shape, bad in itertools.product(FLAWS, ["READ", "WRITE"], SHAPES, ["local", "remote"]):
            local, remote = (us.at[flaw], theirs["good"]) if bad == "local" else (us.at["good"], theirs[flaw])
            only_read = flaw == "readonly" and (bad == "local") == (op == "WRITE")
            with contextlib.nullcontext() if only_read else pytest.raises(ferry.FerryError, match="unmapped"):
                move(us.agent, op, local, remote, "owner", *shape)

        for block, count, stride in SHAPES:
            moved = (np.arange(count)[:, None] * stride + np.arange(block)).ravel()
            us.good[:] = np.random.default_rng().integers(256, size=SIZE)
            expected = np.zeros(SIZE, np.uint8)
            expected[moved] = us.good[moved]
            move(us.agent, "WRITE", us.at["good"], theirs["good"], "owner", block, count, stride)
            us.good[:] = 0
            move(us.agent, "READ", us.at["good"], theirs["good"], "owner", block, count, stride)
            assert np.array_equal(us.good, expected)
        assert handlers() == us.handlers
        if where == "apart":
            owner.stdin.close()
            assert owner.wait(60) == 0


@pytest.mark.parametrize("handler", ["never", "before", "after", "disabled", "sigbus", "seccomp"])
@pytest.mark.parametrize(("transport", "where"), [("tcp", "apart"), ("shm", "apart"), ("shm", "together")])
def test_bad_memory_is_the_requests_error(transport, where, handler):
    run(use_bad_memory, transport, handler, where)


def truncate_in_flight(transport):
    a, b = new_agent("a", transport), new_agent("b", transport)
    faulthandler.enable()
    with tempfile.TemporaryFile() as file:
        file.truncate(SIZE)
        source, target = np.ones(SIZE, np.uint8), np.memmap(file, np.uint8, "r+", shape=SIZE)
        a.register_memory([(source.ctypes.data, SIZE, 0, "")], "DRAM")
        b.register_memory([(target.ctypes.data, SIZE, 0, "")], "DRAM")
        a.add_remote_agent(b.get_agent_metadata())
        for _ in range(50):
            file.truncate(SIZE)
            (timer := threading.Timer(0.002, file.truncate, [0])).start()
            with pytest.raises(ferry.FerryError, match="unmapped"):
                while True:
                    move(a, "WRITE", source.ctypes.data, target.ctypes.data, "b", SIZE, 1)
            timer.join()


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_memory_may_go_bad_during_a_copy(transport):
    run(truncate_in_flight, transport)


# Forks


def holdings():
    """This process's sockets, and its descriptors and mappings of ferry's shared memory."""
    found = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:ferry" in line]
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(entry)
            if int(entry.name) > 2 and target.startswith(("socket:", "/memfd:ferry")):
                found.append((int(entry.name), target))
    return found


def free_ports(n):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(n)]


def listening_agent(transport, port, metadata_port):
    settings = {"enable_listen_thread": True, "listen_port": int(metadata_port), "secret": "the tests' own secret"}
    return new_agent("worker", transport, listen=f"127.0.0.1:{port}", **settings)


def fork_a_helper(transport, how, *ports):
    agent, memory = listening_agent(transport, *ports), np.zeros(SIZE, np.uint8)
    agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
    print(agent.get_agent_metadata().hex(), memory.ctypes.data, flush=True)
    agent.wait_notifs(60)
    assert holdings()
    if not ctypes.PyDLL(None).fork():  # as C does it, so that no hook of Python's helps
        os.write(1, f"{holdings()}\n".encode())
        os.read(0, 1)
        os._exit(0)
    if how == "close":
        agent.close()
    os.write(1, b"[]\n")
    os.read(0, 1)


@pytest.mark.parametrize("how", ["close", "kill"])
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_forked_helper_keeps_nothing(transport, how):
    *ports, metrics = free_ports(3)
    with (
        start(fork_a_helper, transport, how, *ports, FERRY_METRICS=f"127.0.0.1:{metrics}") as worker,
        new_agent("peer", transport, timeout=600) as agent,
    ):
        metadata, remote = worker.stdout.readline().split()
        memory = np.ones(SIZE, np.uint8)
        agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
        agent.add_remote_agent(bytes.fromhex(metadata))
        move(agent, "WRITE", memory.ctypes.data, int(remote), "worker")
        with socket.create_connection(("127.0.0.1", metrics)) as scraper:
            scraper.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b"200 OK" in scraper.recv(100)
            agent.send_notif("worker", b"fork")
            assert [worker.stdout.readline(), worker.stdout.readline()] == ["[]\n", "[]\n"]
        if how == "kill":
            worker.kill()
            worker.wait()
            with pytest.raises(ferry.FerryError, match=r"exited|closed or reset"):
                agent.wait_notifs(60)
            socket.create_server(("127.0.0.1", metrics)).close()
        listening_agent(transport, *ports).close()


def in_child(check):
    if not (pid := os.fork()):
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


def fork_while_connecting(transport):
    def churn():
        memory = np.ones(SIZE, np.uint8)
        for i in range(40):
            with new_agent(f"a{i}", transport) as a, new_agent(f"b{i}", transport) as b:
                for agent in a, b:
                    agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
                a.add_remote_agent(b.get_agent_metadata())
                move(a, "WRITE", memory.ctypes.data, memory.ctypes.data + 1024, b.name)
        finished.set()

    def is_blank(fd):
        """A socket that never had an address holds nothing, and neither does a look at the interfaces."""
        with socket.socket(fileno=fd) as sock:
            if sock.family == socket.AF_UNIX:
                with contextlib.suppress(OSError):
                    return sock.getpeername() is None
                return not sock.getsockname()
            return sock.family == socket.AF_NETLINK or sock.getsockname()[1] == 0

    def clean():
        held = holdings()
        return all(isinstance(each, tuple) and "socket" in each[1] and is_blank(each[0]) for each in held) or print(
            held
        )

    new_agent("first", transport).close()  # Go probes the IP stack once, with sockets of its own
    finished = threading.Event()
    (thread := threading.Thread(target=churn, daemon=True)).start()
    while thread.is_alive():
        in_child(clean)
    assert finished.is_set()


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_fork_at_any_moment_keeps_nothing(transport):
    run(fork_while_connecting, transport)


def reuse_descriptors():
    with new_agent("a", "shm") as a, new_agent("b", "shm") as b:
        a.add_remote_agent(b.get_agent_metadata())
        a.send_notif("b", b"hello")
        b.wait_notifs(60)
        used = {each[0] for each in holdings() if isinstance(each, tuple)}
    ours = [socket.socket() for _ in range(max(used))]
    assert used <= {each.fileno() for each in ours}
    before = holdings()
    in_child(lambda: holdings() == before)


def test_a_child_keeps_the_applications_descriptors():
    run(reuse_descriptors)


# The dynamic linker


def load_library():
    ctypes.CDLL(str(Path(ferry.__file__).with_name("libferry.so")), os.RTLD_NOW)
    new_agent("bound", "shm").close()


def test_every_symbol_can_be_bound_at_once():
    run(load_library, LD_BIND_NOW="1")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
