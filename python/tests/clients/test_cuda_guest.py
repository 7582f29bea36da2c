"""ferry must not deadlock its host's CUDA streams, or break its graph captures."""

import time

import pytest
import torch
from child import Child, eventually
from test_torch import needs_gpu, pattern

import ferry

pytestmark = needs_gpu
HOST, PEER = 1, 2  # the seeds of their tensors
held = {}


# In the children


def warm_up():
    """Loads the kernels that the tests rely on, since loading one can wait for every stream."""
    held["gate"], held["stream"] = torch.cuda.Stream(), torch.cuda.Stream()
    held["counter"] = torch.zeros(8, device="cuda").add_(1)
    torch.mul(pattern(0, "cuda").zero_(), 2)
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()
    begin_capture()
    end_capture()


def open_agent(name, seed, backend):
    if "agent" in held:
        held["agent"].close()
    config = ferry.nixl_agent_config(transports=["tcp"] if backend == "tcp" else [])
    held.update(agent=ferry.nixl_agent(name, config), tensor=pattern(seed, "cuda"), backend=backend)
    torch.cuda.synchronize()
    held["local"] = held["agent"].register_memory(held["tensor"]).trim()
    return held["agent"].get_agent_metadata(), held["local"]


def prepare(operation, metadata, remote):
    agent = held["agent"]
    held["xfer"] = agent.initialize_xfer(operation, held["local"], remote, agent.add_remote_agent(metadata), b"moved")


def finish():
    assert held["agent"].wait_xfer(held["xfer"], 10) == "DONE"
    path = held["agent"].get_xfer_path(held["xfer"])
    assert path.backend == held["backend"] and not path.fallback, path


def move():
    held["agent"].transfer(held["xfer"])
    finish()


def post_behind_gate(last=lambda: None):
    """Posts the transfer after half a second of work on another stream, and after what last queues there."""
    with torch.cuda.stream(held["gate"]):
        torch.cuda._sleep(1_000_000_000)
        last()
    assert held["agent"].transfer(held["xfer"], stream=held["gate"]) == "PROC"


def holds(seed):
    return torch.equal(held["tensor"].cpu(), pattern(seed, "cpu"))


def await_notification():
    assert held["agent"].wait_notifs(10) == {"host": [b"moved"]}


def await_peer_down():
    assert eventually(lambda: any(event.kind == "peer down" for event in held["agent"].get_events()), 10)
    time.sleep(1)  # nothing tells when its memory has been unmapped


def begin_capture():
    """Unlike torch.cuda.graph, it does not wait for the other streams first."""
    held["graph"] = torch.cuda.CUDAGraph()
    torch.cuda.set_stream(held["stream"])
    held["graph"].capture_begin(capture_error_mode="global")
    held["counter"].add_(1)


def end_capture():
    """Fails unless the graph holds the work from both ends of the capture."""
    held["counter"].add_(1)
    held["graph"].capture_end()
    torch.cuda.set_stream(torch.cuda.default_stream())
    held["counter"].zero_()
    held["graph"].replay()
    assert held["counter"].tolist() == [2] * 8
    del held["graph"]


def capturing():
    return "graph" in held


def post_and_begin_capture():
    post_behind_gate()
    begin_capture()
    assert held["agent"].check_xfer_state(held["xfer"]) == "PROC", "it ended before the capture began"


def misuse_capturing_stream(call):
    if call == "wait":
        post_and_begin_capture()
    else:
        begin_capture()
    with pytest.raises(ferry.FerryError):
        if call == "wait":
            held["agent"].stream_wait_xfer(held["xfer"], held["stream"])
        else:
            held["agent"].transfer(held["xfer"], stream=held["stream"])
    end_capture()
    if call == "wait":
        finish()


def wait_on_stream_then(action):
    tensor, doubled = held["tensor"], torch.empty_like(held["tensor"])
    spare = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    post_behind_gate(tensor.zero_)  # a read that started early would be wiped out
    held["agent"].stream_wait_xfer(held["xfer"], torch.cuda.current_stream())
    torch.mul(tensor, 2, out=doubled)
    if action == "cpu":
        doubled = doubled.cpu()
    elif action == "new kernel":
        {"nvlink": torch.cumsum, "tcp": torch.sort}[held["backend"]](held["counter"], 0)  # used nowhere else
    else:
        del spare
        torch.cuda.empty_cache()
    assert torch.equal(doubled.cpu(), 2 * pattern(PEER, "cpu")), "the stream did not see the peer's bytes"
    finish()


# In the test's process


@pytest.fixture(scope="module")
def children():
    children = {}
    yield children
    for child in children.values():
        child.kill()


@pytest.fixture
def processes(children):
    """They are slow to start, so they serve test after test until one fails, which may have ruined its context."""
    if any(child.failed for child in children.values()):
        while children:
            children.popitem()[1].kill()
    new = {name: Child(name, 15) for name in ("host", "peer", "doomed") if name not in children}
    children.update(new)
    for wait in [child.begin(warm_up, seconds=90) for child in new.values()]:
        wait()
    yield children
    if not children["host"].failed and children["host"].call(capturing):  # the test ended midway
        children["host"].failed = True


def connect(host, peer, backend, host_does="READ"):
    """Gives each a fresh agent, and a transfer of the other's whole tensor. The peer's is a read."""
    opening = [host.begin(open_agent, "host", HOST, backend), peer.begin(open_agent, "peer", PEER, backend)]
    hosts, peers = (wait() for wait in opening)
    host.call(prepare, host_does, *peers)
    peer.call(prepare, "READ", *hosts)
    return host, peer


def test_a_capture_survives_a_peers_read_over_tcp(processes):
    host, peer = connect(processes["host"], processes["peer"], "tcp")
    host.call(begin_capture)
    peer.call(move)
    host.call(end_capture)
    assert peer.call(holds, HOST)
    peer.call(move)


def test_a_capture_survives_a_peers_exit(processes):
    host, peer = connect(processes["host"], processes["doomed"], "nvlink")
    host.call(move)  # the peer's memory is now mapped
    host.call(begin_capture)
    peer.kill()
    host.call(await_peer_down)
    host.call(end_capture)
    assert host.call(holds, PEER)


@pytest.mark.parametrize("backend", ["nvlink", "tcp"])
def test_a_capture_survives_a_post_that_waits_for_another_stream(processes, backend):
    host, peer = connect(processes["host"], processes["peer"], backend, "WRITE")
    host.call(post_and_begin_capture)
    peer.call(await_notification)
    host.call(end_capture)
    host.call(finish)
    assert peer.call(holds, HOST)


@pytest.mark.parametrize("call", ["post", "wait"])
def test_a_capturing_stream_is_refused(processes, call):
    host, _ = connect(processes["host"], processes["peer"], "nvlink")
    host.call(misuse_capturing_stream, call)
    if call == "post":
        assert host.call(holds, HOST)
    host.call(post_behind_gate)  # a posting's options persist, so this names a stream again
    host.call(finish)
    assert host.call(holds, PEER)


@pytest.mark.parametrize("action", ["cpu", "new kernel", "empty_cache"])
@pytest.mark.parametrize("backend", ["nvlink", "tcp"])
def test_a_stream_that_waits_for_a_transfer_blocks_nothing_for_good(processes, backend, action):
    host, _ = connect(processes["host"], processes["peer"], backend)
    host.call(wait_on_stream_then, action)
