"""Two real vLLM engines on one GPU, prefill and decode, with a small Llama of random weights.

The tests share the engines, and the last one kills prefill. It measures the GPU's free memory, so nothing
else may be using the GPU.
"""

import ctypes
import itertools
import os
import random
import socket
import zlib
from typing import NamedTuple

import pytest
from child import Child, eventually

LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 4, 8, 128, 4096
TOKEN_BYTES = LAYERS * 2 * HEADS * HEAD_SIZE * 2  # a key and a value, in bfloat16
CACHE_BYTES = 4 << 30  # well over what a CUDA context takes, so that a cache that stays mapped shows
PATIENCE = 20  # seconds, for what should take milliseconds
# The logits have a standard deviation of 1.6. Other keys and values move them by as much, and rounding by hundredths.
LOGIT_TOLERANCE = 0.5
held = {}
seeds = itertools.count()


def has_gpu():
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


pytestmark = pytest.mark.skipif(not has_gpu(), reason="it needs a GPU")


class Pull(NamedTuple):
    """A transfer, as it was when vLLM released it."""

    outcome: str
    path: object = None
    size: int = 0


class Answer(NamedTuple):
    tokens: list
    finish_reason: str
    logits: object  # those of the last token
    transfer: dict | None  # what prefill tells decode
    checksums: list  # one for each block that prefill offers, or that decode has pulled
    pulls: list


# In the engines' processes


def import_vllm(port):
    os.environ.update(
        NCCL_SOCKET_IFNAME="lo",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(port),
        VLLM_TARGET_DEVICE="cuda",
        VLLM_USE_FLASHINFER_SAMPLER="0",
    )
    from vllm import LLM  # noqa: F401


def watch_ferry():
    """Counts vLLM's postings and records their ends. A posting waits for the stream held["gate"], if there is one."""
    import ferry

    transfer, release = ferry.nixl_agent.transfer, ferry.nixl_agent.release_xfer_handle
    held.update(posts=0, pulls=[])

    def watched_transfer(agent, handle, *args, **options):
        held["posts"] += 1
        return transfer(agent, handle, *args, stream=held.pop("gate", None), **options)

    def watched_release(agent, handle):
        try:
            state = agent.check_xfer_state(handle)
            pull = Pull(state, agent.get_xfer_path(handle), agent.get_xfer_telemetry(handle).totalBytes)
        except ferry.FerryError as error:
            pull = Pull(repr(error))
        held["pulls"].append(pull)
        release(agent, handle)

    ferry.nixl_agent.transfer, ferry.nixl_agent.release_xfer_handle = watched_transfer, watched_release


def start(model, role):
    from vllm import LLM
    from vllm.config import KVTransferConfig

    watch_ferry()
    llm = LLM(
        model,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        async_scheduling=False,
        max_model_len=4096,
        max_num_seqs=16,
        kv_cache_memory_bytes=CACHE_BYTES,
        gpu_memory_utilization=0.3,
        attention_backend="TRITON_ATTN",
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2]},
        kv_transfer_config=KVTransferConfig(
            kv_connector="NixlConnector",
            kv_role=role,
            kv_load_failure_policy="fail",
            kv_connector_extra_config={"kv_lease_duration": 600},  # so that only a notification frees prefill's blocks
        ),
    )
    held.update(llm=llm, engine=llm.llm_engine, scheduler=llm.llm_engine.engine_core.engine_core.scheduler)
    llm.apply_model(watch_logits)
    # Scatter the blocks, as hours of serving do.
    free = held["scheduler"].kv_cache_manager.block_pool.free_block_queue
    blocks = free.popleft_n(free.num_free_blocks)
    random.Random(role).shuffle(blocks)
    free.append_n(blocks)


def watch_logits(model):
    """Asking vLLM for logprobs instead would make it compile more kernels."""
    model.logits_processor.register_forward_hook(lambda _, __, logits: held.update(logits=logits[-1].clone()))


def checksums(blocks):
    import torch
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    layers = get_kv_transfer_group().connector_worker.device_kv_caches
    rows = torch.cat([layers[name][list(blocks)].flatten(1) for name in sorted(layers)], 1)
    return [zlib.crc32(row.tobytes()) for row in rows.cpu().contiguous().view(torch.uint8).numpy()]


def add(prompt, transfer, tokens=1):
    """Returns the scheduler's name for the request."""
    from vllm import SamplingParams

    held.update(posts=0, pulls=[], logits=None, outputs=[])
    extra = {"kv_transfer_params": transfer} if transfer else None
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, extra_args=extra)
    return held["engine"].add_request(f"request-{next(seeds)}", {"prompt_token_ids": prompt}, params)


def step_until(what, condition, seconds=PATIENCE):
    def step():
        held["outputs"] += held["engine"].step()
        return condition()

    assert eventually(step, seconds), (
        f"{what} did not come in {seconds} s: {held['posts']} posted, released {held['pulls']}, "
        f"requests { ({name: str(request.status) for name, request in held['scheduler'].requests.items()}) }, "
        f"{held['scheduler'].kv_cache_manager.usage:.3%} of the blocks in use, outputs {held['outputs']}"
    )


def finished():
    return any(output.finished for output in held["outputs"])


def generate(prompt, transfer=None, tokens=1):
    name, sums = add(prompt, transfer, tokens), []
    if transfer and transfer.get("do_remote_prefill"):
        step_until("the end of the pull", lambda: held["pulls"] or finished())
        if not finished():  # the next step computes the prompt's last token again, and overwrites its key and value
            sums = checksums(held["scheduler"].kv_cache_manager.get_block_ids(name)[0])
    step_until("the end of the request", finished, 80)  # Triton may have kernels to compile
    output = held["outputs"][-1]
    if transfer and transfer.get("do_remote_decode"):
        sums = checksums(output.kv_transfer_params["remote_block_ids"][0])
    logits = None if held["logits"] is None else held["logits"].float().cpu().numpy()
    text = output.outputs[0]
    return Answer(list(text.token_ids), text.finish_reason, logits, output.kv_transfer_params, sums, held["pulls"])


def delay_next_pull():
    import torch

    held["gate"] = torch.cuda.Stream()
    with torch.cuda.stream(held["gate"]):
        torch.cuda._sleep(2_000_000_000)  # about a second


def abort(prompt, transfer, when):
    """Returns the pulls that were made for the request, once all its blocks are free."""
    name = add(prompt, transfer)
    if when == "in flight":
        delay_next_pull()
    if when != "unscheduled":
        step_until("the posting", lambda: held["posts"])
    if when == "in flight":
        assert not held["pulls"], f"the pull has ended already: {held['pulls']}"
    held["engine"].abort_request([name], internal=True)
    await_free_blocks()
    assert not held["outputs"], f"the aborted request was answered: {held['outputs']}"
    return held["pulls"]


def await_free_blocks():
    scheduler = held["scheduler"]
    step_until("the return of every block", lambda: not scheduler.requests and scheduler.kv_cache_manager.usage == 0)


def gpu_memory():
    """Returns the bytes that are free on the GPU, and those that PyTorch holds in this process."""
    import torch

    return torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()


# In the test's process


def make_model(path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        head_dim=HEAD_SIZE,
        hidden_size=HEADS * HEAD_SIZE,
        intermediate_size=2048,
        vocab_size=VOCABULARY,
        max_position_embeddings=16384,
        initializer_range=0.05,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(path)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    model = str(tmp_path_factory.mktemp("llama"))
    both = prefill, decode = Child("prefill", 110), Child("decode", 110)
    try:
        imports = [engine.begin(import_vllm, port) for engine, port in zip(both, free_ports(), strict=True)]
        make_model(model)
        for wait in imports:
            wait()
        starts = [
            prefill.begin(start, model, "kv_producer", seconds=180),
            decode.begin(start, model, "kv_consumer", seconds=180),
        ]
        for wait in starts:
            wait()
        yield both
    finally:
        for engine in both:
            engine.kill()


def new_prompt(length):
    """No two are alike, so a block that is left from an earlier request cannot pass for a pulled one."""
    return random.Random(next(seeds)).choices(range(5, VOCABULARY), k=length)


def offer(prefill, prompt):
    answer = prefill.call(generate, prompt, {"do_remote_decode": True})
    assert len(set(answer.checksums)) == len(answer.checksums) > 0
    return answer


def assert_pulled_directly(pulls, prompt):
    assert [pull.outcome for pull in pulls] == ["DONE"], pulls
    assert pulls[0].path.backend == "nvlink" and not pulls[0].path.fallback, pulls
    assert pulls[0].size >= len(prompt) * TOKEN_BYTES, pulls


def assert_same_token(got, want):
    """Rounding can decide a near tie either way."""
    assert got.finish_reason == "length" and len(got.tokens) == 1
    assert abs(got.logits - want.logits).max() < LOGIT_TOLERANCE < want.logits.std()
    assert want.logits[want.tokens[0]] - want.logits[got.tokens[0]] < LOGIT_TOLERANCE


def hand_over(prefill, decode, length):
    prompt = new_prompt(length)
    want = offer(prefill, prompt)
    got = decode.call(generate, prompt, want.transfer)
    assert_pulled_directly(got.pulls, prompt)
    assert got.checksums == want.checksums  # before decode had computed anything
    assert_same_token(got, want)
    prefill.call(await_free_blocks)
    decode.call(await_free_blocks)


@pytest.mark.parametrize("length", [7, 64, 1001, 4000])
def test_decode_goes_on_from_prefills_cache(engines, length):
    hand_over(*engines, length)


@pytest.mark.parametrize("when", ["unscheduled", "just posted", "in flight"])
def test_an_aborted_request_frees_both_engines_blocks(engines, when):
    prefill, decode = engines
    hand_over(prefill, decode, 100)  # the engines have now met
    prompt = new_prompt(4000)
    pulls = decode.call(abort, prompt, offer(prefill, prompt).transfer, when)
    if when == "unscheduled":
        assert pulls == []
    else:
        assert_pulled_directly(pulls, prompt)  # vLLM lets it end before it frees the blocks
    prefill.call(await_free_blocks)
    hand_over(prefill, decode, 1000)


def test_decode_outlives_prefill(engines):
    prefill, decode = engines
    hand_over(prefill, decode, 1000)  # decode has now mapped prefill's cache, which keeps it allocated
    prompt = new_prompt(1000)
    want = offer(prefill, prompt)
    free, reserved = prefill.call(gpu_memory)
    assert reserved > CACHE_BYTES * 0.99
    prefill.kill()

    # Decode does not step meanwhile, so nothing calls ferry.
    eventually(lambda: decode.call(gpu_memory)[0] - free >= reserved, PATIENCE)
    returned = decode.call(gpu_memory)[0] - free
    print(f"{returned >> 20} MiB came back, and prefill's tensors had {reserved >> 20} MiB")

    failed = decode.call(generate, prompt, want.transfer)
    assert (failed.finish_reason, failed.tokens) == ("error", []), failed.pulls
    decode.call(await_free_blocks)
    local = decode.call(generate, prompt)
    assert local.pulls == []
    assert_same_token(local, want)
    assert len(decode.call(generate, prompt, None, 8).tokens) == 8  # these replay a CUDA graph
    assert returned >= reserved
