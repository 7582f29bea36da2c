"""SGLang's disaggregation with its NIXL backend: bootstrap server, managers, senders and receivers, on host memory."""

import time

import numpy as np
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll
from sglang.srt.disaggregation.nixl.conn import NixlKVBootstrapServer, NixlKVManager, NixlKVReceiver, NixlKVSender
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

PLANES, PAGES, PAGE_BYTES, PORT = 8, 256, 4096, 8998
BOOTSTRAP = f"127.0.0.1:{PORT}"
held = {}


def memory(mode):
    rng = np.random.default_rng(len(mode))
    return rng.integers(0, 256, (PLANES, PAGES, PAGE_BYTES), np.uint8), rng.integers(0, 256, (16, 64), np.uint8)


def start(mode):
    server_args = ServerArgs(
        model_path="dummy",
        device="cpu",
        host="127.0.0.1",
        page_size=16,
        disaggregation_mode=mode,
        disaggregation_transfer_backend="nixl",
        disaggregation_bootstrap_port=PORT,
    )
    publish(server_args, role="scheduler", ranks=SpawnRanks(0))
    init_distributed_environment(1, 0, f"tcp://127.0.0.1:{PORT + len(mode)}", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    if mode == "prefill":
        held["bootstrap"] = NixlKVBootstrapServer("127.0.0.1", PORT)
    kv, aux = held["memory"] = memory(mode)
    args = KVArgs()
    vars(args).update(
        {name: [] for name in KVArgs.__annotations__ if name.startswith("state_")},
        engine_rank=0, ib_device="", gpu_id=0, pp_rank=0, system_dp_rank=0, prefill_start_layer=0,
        prefill_end_layer=None, rust_http_port=None,
        page_size=16, kv_head_num=1, total_kv_head_num=1, kv_cache_dtype_str="bfloat16",
        kv_layer_ids=[], mla_compression_ratios=None,
        kv_data_ptrs=[plane.ctypes.data for plane in kv], kv_data_lens=[kv[0].nbytes] * PLANES,
        kv_item_lens=[PAGE_BYTES] * PLANES, kv_data_mem_kinds=["DRAM"] * PLANES,
        aux_data_ptrs=[aux.ctypes.data], aux_data_lens=[aux.nbytes], aux_item_lens=[64],
    )  # fmt: skip
    held["manager"] = NixlKVManager(args, DisaggregationMode(mode), server_args)


def reach(state, ends):
    deadline = time.monotonic() + 60
    while any((now := end.poll()) < state for end in ends):
        assert now != KVPoll.Failed and time.monotonic() < deadline
        time.sleep(0.001)


def send(requests):
    senders = [NixlKVSender(held["manager"], BOOTSTRAP, room) for room in range(1, len(requests) + 1)]
    reach(KVPoll.WaitingForInput, senders)
    for i, (sender, pages) in enumerate(zip(senders, requests, strict=True)):
        sender.init(len(pages), i)
        for chunk in np.array_split(pages, 2):
            sender.send(chunk)
    reach(KVPoll.Success, senders)


def receive(requests):
    while not held["manager"].try_ensure_parallel_info(BOOTSTRAP):
        time.sleep(0.1)
    receivers = [NixlKVReceiver(held["manager"], BOOTSTRAP, room) for room in range(1, len(requests) + 1)]
    for i, (receiver, pages) in enumerate(zip(receivers, requests, strict=True)):
        receiver.init(0)
        receiver.send_metadata(pages, i)
    reach(KVPoll.Success, receivers)
    return held["memory"]


def test_prefill_pushes_to_decode(processes):
    prefill, decode = processes
    for started in [prefill.submit(start, "prefill"), decode.submit(start, "decode")]:
        started.result()
    ours, theirs = (
        np.random.default_rng(seed).permutation(PAGES)[:200].astype(np.int32).reshape(8, -1) for seed in (1, 2)
    )
    sent, received = prefill.submit(send, ours), decode.submit(receive, theirs)
    (source, source_aux), (want, want_aux) = memory("prefill"), memory("decode")
    want[:, theirs], want_aux[:8] = source[:, ours], source_aux[:8]
    got, got_aux = received.result()
    sent.result()
    assert np.array_equal(got, want) and np.array_equal(got_aux, want_aux)
