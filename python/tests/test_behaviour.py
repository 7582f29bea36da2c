"""What programs written for NIXL rely on. It passes whether `nixl` is NIXL or ferry."""

import ctypes
import pickle
import threading
import time
import uuid

import numpy as np
import pytest
from nixl import _bindings as bindings
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t

BLOCK, BLOCKS = 1000, 64


class Side:
    def __init__(self, seed, **config):
        config = {"capture_telemetry": True, "sync_mode": nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT, **config}
        self.agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(**config))
        self.name = self.agent.name
        self.memory = np.random.default_rng(seed).integers(0, 256, (BLOCKS, BLOCK), np.uint8)
        self.base = self.memory.ctypes.data
        self.registered = self.agent.register_memory([(self.base, self.memory.nbytes, 0, "kv")], "DRAM")

    def tuples(self, blocks=range(BLOCKS)):
        return [(self.base + i * BLOCK, BLOCK, 0) for i in blocks]

    def descs(self, *blocks):
        return self.agent.get_xfer_descs(self.tuples(blocks), "DRAM")


@pytest.fixture
def pair():
    us, peer = Side(1), Side(2)
    assert us.agent.add_remote_agent(peer.agent.get_agent_metadata()) == peer.name.encode()
    return us, peer


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
    return value


def run(agent, handle, *notif):
    assert agent.transfer(handle, *notif) in ("DONE", "PROC")
    until(lambda: agent.check_xfer_state(handle) == "DONE")


@pytest.mark.parametrize("op", ["READ", "WRITE"])
def test_lists(pair, op):
    us, peer = pair
    source, target = (peer, us) if op == "READ" else (us, peer)
    want = target.memory.copy()
    ours, theirs = [5, 1, 9], [0, 7, 3]
    want[ours if op == "READ" else theirs] = source.memory[theirs if op == "READ" else ours]
    handle = us.agent.initialize_xfer(op, us.descs(*ours), peer.descs(*theirs), peer.name, b"a\0b")
    run(us.agent, handle)
    assert until(peer.agent.get_new_notifs) == {us.name: [b"a\0b"]}
    np.testing.assert_array_equal(target.memory, want)

    telemetry = us.agent.get_xfer_telemetry(handle)
    assert (telemetry.totalBytes, telemetry.descCount) == (3 * BLOCK, 3)
    assert telemetry.startTime > 0 and telemetry.xferDuration >= telemetry.postDuration >= 0
    assert us.agent.query_xfer_backend(handle) == "UCX"
    assert len(us.agent.estimate_xfer_cost(handle)) == 3
    us.agent.release_xfer_handle(handle)
    us.agent.release_xfer_handle(handle)


FORMS = {
    "tuples": lambda side: side.tuples(),
    "int64": lambda side: np.array(side.tuples(), np.int64),
    "uint64": lambda side: np.array(side.tuples(), np.uint64),
    "list": lambda side: side.descs(*range(BLOCKS)),
    "strided": lambda side: np.array([(side.base, BLOCK, 0, BLOCK, BLOCKS)], np.uint64),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("indices", [list, lambda values: np.array(values, np.int32)])
def test_prepared_lists(pair, form, indices):
    us, peer = pair
    local = us.agent.prep_xfer_dlist("NIXL_INIT_AGENT", FORMS[form](us), "DRAM")
    remote = us.agent.prep_xfer_dlist(peer.name.encode(), FORMS[form](peer), "cpu")
    want = us.memory.copy()
    want[[63, 2, 3]] = peer.memory[[0, 10, 11]]
    handle = us.agent.make_prepped_xfer("READ", local, indices([63, 2, 3]), remote, indices([0, 10, 11]))
    run(us.agent, handle)
    np.testing.assert_array_equal(us.memory, want)
    for each in (handle, local, remote):
        each.release()


def test_a_repost_keeps_or_replaces_its_notification(pair):
    us, peer = pair
    handle = us.agent.initialize_xfer("WRITE", us.descs(0), peer.descs(0), peer.name, b"first")
    run(us.agent, handle)
    run(us.agent, handle, b"second")
    until(lambda: len(peer.agent.update_notifs().get(us.name, [])) == 2)
    assert peer.agent.notifs == {us.name: [b"first", b"second"]}
    assert not peer.agent.check_remote_xfer_done(us.name, b"cond")
    assert peer.agent.check_remote_xfer_done(us.name, b"cond", tag_is_prefix=False)
    assert peer.agent.check_remote_xfer_done(us.name, b"fir")
    assert not peer.agent.check_remote_xfer_done(us.name, b"")


def test_notifications_arrive_in_order(pair):
    us, peer = pair
    sent = [b"%d" % (i // 2) for i in range(200)]
    for msg in sent:
        us.agent.send_notif(peer.name, msg)
    until(lambda: len(peer.agent.update_notifs().get(us.name, [])) == len(sent))
    assert peer.agent.notifs[us.name] == sent
    assert peer.agent.get_new_notifs() == {}


def test_metadata_comes_in_parts_and_goes(pair):
    us, peer = pair
    extra = ctypes.create_string_buffer(b"extra", BLOCK)
    more = peer.agent.register_memory([(ctypes.addressof(extra), BLOCK, 0, "")], "DRAM")
    assert us.agent.check_remote_metadata(peer.name)
    assert not us.agent.check_remote_metadata(peer.name, more.trim())
    us.agent.add_remote_agent(peer.agent.get_partial_agent_metadata(more, True))
    assert us.agent.check_remote_metadata(peer.name, more.trim())
    us.agent.make_connection(peer.name)
    run(us.agent, us.agent.initialize_xfer("READ", us.descs(0), more.trim(), peer.name))
    assert us.memory[0].tobytes() == extra.raw

    us.agent.remove_remote_agent(peer.name)
    assert not us.agent.check_remote_metadata(peer.name)
    peer.agent.deregister_memory(more)


def test_exceptions(pair):
    us, peer = pair
    agent = us.agent
    outside = agent.get_xfer_descs([(peer.base + peer.memory.nbytes, BLOCK, 0)], "DRAM")
    for error, call in [
        (bindings.nixlNotFoundError, lambda: agent.initialize_xfer("READ", us.descs(0), peer.descs(0), "nobody")),
        (bindings.nixlNotFoundError, lambda: agent.initialize_xfer("READ", us.descs(0), outside, peer.name)),
        (bindings.nixlNotFoundError, lambda: agent.prep_xfer_dlist(peer.name, outside)),
        (bindings.nixlNotFoundError, lambda: agent.send_notif("nobody", b"x")),
        (bindings.nixlNotFoundError, lambda: agent.deregister_memory(peer.registered)),
        (bindings.nixlNotFoundError, lambda: agent.create_backend("NOSUCH")),
        (bindings.nixlMismatchError, lambda: agent.add_remote_agent(b"not metadata")),
        (
            bindings.nixlInvalidParamError,
            lambda: agent.initialize_xfer("READ", us.descs(0), peer.descs(0, 1), peer.name),
        ),
        (KeyError, lambda: agent.initialize_xfer("COPY", us.descs(0), peer.descs(0), peer.name)),
        (KeyError, lambda: agent.get_xfer_descs(us.tuples(), "DISK")),
        (ValueError, lambda: nixl_agent("")),
    ]:
        with pytest.raises(error):
            call()
    local, remote = agent.prep_xfer_dlist("", us.descs(0)), agent.prep_xfer_dlist(peer.name, peer.descs(0))
    with pytest.raises(bindings.nixlInvalidParamError):
        agent.make_prepped_xfer("READ", local, [1], remote, [0])
    with pytest.raises(bindings.nixlNotPostedError):
        agent.check_xfer_state(agent.make_prepped_xfer("READ", local, [0], remote, [0]))


def test_descriptor_lists(pair):
    us, _ = pair
    descs = us.descs(1, 2)
    assert (
        us.agent.deserialize_descs(us.agent.get_serialized_descs(descs)) == descs == pickle.loads(pickle.dumps(descs))
    )
    assert (descs.descCount(), descs[1], descs.getType()) == (2, us.tuples()[2], bindings.DRAM_SEG)
    descs.addDesc((1, 2, 3))
    descs.remDesc(0)
    descs[0] = (4, 5, 6)
    assert descs == bindings.nixlXferDList(bindings.DRAM_SEG, [(4, 5, 6), (1, 2, 3)])
    assert descs.index((1, 2, 3)) == 1
    descs.clear()
    assert descs.isEmpty() and us.registered
    assert pickle.loads(pickle.dumps(us.registered))[0] == (us.base, BLOCK * BLOCKS, 0, b"kv")


def test_a_backend_made_by_hand():
    agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(backends=[], num_threads=2))
    assert "UCX" in agent.get_plugin_list() and not agent.backends
    agent.create_backend("UCX", {"num_threads": "1"})
    assert {"DRAM_SEG", "VRAM_SEG"} <= set(agent.get_backend_mem_types("UCX"))


def test_threads_that_leave_handles_to_the_collector(pair):
    us, peer = pair

    def work(first):
        for block in range(first, BLOCKS, 4):
            run(us.agent, us.agent.initialize_xfer("WRITE", us.descs(block), peer.descs(block), peer.name, b"x"))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    until(lambda: len(peer.agent.update_notifs().get(us.name, [])) == BLOCKS)
    np.testing.assert_array_equal(peer.memory, us.memory)
