"""Tensors, and on a GPU the streams and the allocator that come with them."""

import ctypes
import gc
import os

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ferry

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
held = {}


def pattern(seed, device):
    return torch.rand(3000, 5000, generator=torch.Generator().manual_seed(seed)).to(device)  # over three 20 MiB chunks


def own(device):
    held["agent"], held["tensor"] = ferry.nixl_agent("owner"), pattern(1, device)
    held["agent"].register_memory(held["tensor"])
    return held["agent"].get_agent_metadata(), held["agent"].get_xfer_descs(held["tensor"])


def holds_double(device):
    assert held["agent"].wait_notifs(60) == {"user": [b"doubled"]}
    return torch.equal(held["tensor"], 2 * pattern(1, device))


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def double(device, blob, remote):
    """Reads the owner's tensor, doubles it and writes it back. On a GPU, streams give the order."""
    agent, tensor = ferry.nixl_agent("user"), pattern(2, device)
    context = device == "cuda" and current_context()
    local = agent.register_memory(tensor).trim()
    peer = agent.add_remote_agent(blob)
    read = agent.initialize_xfer("READ", local, remote, peer)
    write = agent.initialize_xfer("WRITE", local, remote, peer, b"doubled")
    if device == "cuda":
        tensor *= 2  # a kernel's first use would wait for the stream
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
            tensor.zero_()
            assert agent.transfer(read, stream=stream) == "PROC"
            agent.stream_wait_xfer(read, stream)
            torch.cuda._sleep(400_000_000)
            tensor *= 2
            agent.transfer(write, event=(event := stream.record_event()))
        assert not event.query() and current_context() == context
    else:
        agent.transfer(read)
        agent.wait_xfer(read)
        tensor *= 2
        agent.transfer(write)
    assert agent.wait_xfer(write, 60) == agent.check_xfer_state(read) == "DONE"
    path = agent.get_xfer_path(write)
    agent.close()
    return path


@pytest.mark.parametrize(
    "device, expandable, mechanism",
    [
        ("cpu", False, "process_vm_writev"),
        pytest.param("cuda", False, "CUDA IPC", marks=needs_gpu),
        pytest.param("cuda", True, "CUDA VMM", marks=needs_gpu),
    ],
)
def test_tensors_move_between_processes(processes, monkeypatch, device, expandable, mechanism):
    monkeypatch.setitem(os.environ, "PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    owner, user = processes
    user.submit(os.getpid)
    path = user.submit(double, device, *owner.submit(own, device).result()).result()
    assert mechanism in path.mechanism and not path.fallback
    assert owner.submit(holds_double, device).result()


def test_registered_tensors_are_kept_alive():
    with ferry.nixl_agent("a") as agent:
        tensor = torch.ones(1000)
        storage, descs = StorageWeakRef(tensor.untyped_storage()), agent.get_xfer_descs(tensor)
        for _ in range(2):
            agent.register_memory([tensor])
        del tensor
        for _ in range(2):
            gc.collect()
            assert not storage.expired()
            agent.deregister_memory(agent.get_reg_descs([(*descs[0], "")], "DRAM"))
        assert storage.expired()


def test_bad_tensors_are_named():
    with ferry.nixl_agent("a") as agent:
        with pytest.raises(ValueError, match="reg_list holds a tensor that is not contiguous"):
            agent.register_memory(torch.ones(2, 3).t())
        with pytest.raises(TypeError, match="descs holds a tuple among its tensors"):
            agent.get_xfer_descs([torch.ones(2), (1, 2, 0)])
        with pytest.raises(ferry.nixlNotSupportedError, match="on meta"):
            agent.get_xfer_descs(torch.ones(2, device="meta"))
