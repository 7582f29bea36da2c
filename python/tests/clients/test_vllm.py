"""Two vLLM engines, from LLM.generate down to NixlConnector. Only the model is replaced: it needs a GPU."""

import json
import os

import pytest
import torch
import vllm.triton_utils
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

LAYERS, HEADS, HEAD_SIZE = 4, 2, 64
INTACT, DAMAGED = 11, 13
held = {}


class NoModel(WorkerBase):
    """Its keys and values are noise made from the prompt. Its one token says whether it got the right ones."""

    get_kv_connector_handshake_metadata = Worker.get_kv_connector_handshake_metadata

    def init_device(self):
        init_worker_distributed_environment(self.vllm_config, 0, self.distributed_init_method, 0, "gloo")

    def load_model(self, **_):
        torch.set_default_dtype(torch.bfloat16)
        with set_current_vllm_config(self.vllm_config):
            for i in range(LAYERS):  # each enters itself in the configuration
                Attention(HEADS, HEAD_SIZE, 1.0, cache_config=self.cache_config, prefix=f"model.layers.{i}.attn")

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return 32 << 20

    def initialize_from_config(self, config):
        ensure_kv_transfer_initialized(self.vllm_config, config)
        self.caches = allocate_kv_cache(config, torch.device("cpu"), self.cache_config.get_resolved_kv_cache_layout())
        self.connector = ActiveKVConnector(self.vllm_config, self.caches)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def execute_model(self, step):
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        tokens = []
        for request in step.scheduled_new_reqs:
            generator, intact = (
                torch.Generator().manual_seed(request.prompt_token_ids[0]),
                request.num_computed_tokens > 0,
            )
            blocks = request.block_ids[0][: len(request.prompt_token_ids) // self.cache_config.block_size]
            for cache in self.caches.values():
                noise = torch.rand(cache[blocks].shape, generator=generator)
                intact = intact and torch.equal(cache[blocks], noise)
                cache[blocks] = noise
            tokens.append([INTACT if intact else DAMAGED])
        ids = [request.req_id for request in step.scheduled_new_reqs]
        output = self.connector.post_forward(step.finished_req_ids)
        return ModelRunnerOutput(ids, tokens, kv_connector_output=output)


def start(model, port):
    # The CPU platform insists on Triton, which only a model would use.
    vllm.triton_utils.HAS_TRITON = True
    current_platform.register_triton_kernel_overrides = lambda: None
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port)
    held["llm"] = LLM(
        model,
        skip_tokenizer_init=True,
        worker_cls=f"{__name__}.NoModel",
        distributed_executor_backend="uni",
        enforce_eager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
        block_size=32,
        kv_transfer_config=KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both", kv_buffer_device="cpu"),
    )


def generate(prompts, transfers):
    params = [SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": each}) for each in transfers]
    outputs = held["llm"].generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return [(output.outputs[0].token_ids[0], output.kv_transfer_params) for output in outputs]


def blocks_in_use():
    core = held["llm"].llm_engine.engine_core.engine_core
    for _ in range(20):
        core.step()
    return core.scheduler.kv_cache_manager.usage


@pytest.fixture
def model(tmp_path):
    shape = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": HEADS * HEAD_SIZE}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", **shape}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def test_decode_pulls_from_prefill(processes, model):
    prefill, decode = processes
    for started in [prefill.submit(start, model, 5601), decode.submit(start, model, 5701)]:
        started.result()
    for first in (100, 200):
        prompts = [[first + i] * (70 + 90 * i) for i in range(4)]
        tokens, transfers = zip(
            *prefill.submit(generate, prompts, [{"do_remote_decode": True}] * 4).result(), strict=True
        )
        assert set(tokens) == {DAMAGED}  # it had to compute them
        assert prefill.submit(blocks_in_use).result() > 0
        assert [token for token, _ in decode.submit(generate, prompts, transfers).result()] == [INTACT] * 4
        assert prefill.submit(blocks_in_use).result() == 0  # the notifications have freed them
