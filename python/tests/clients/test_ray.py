"""Ray's NIXL tensor transport, between two actors."""

import ray
import torch


@ray.remote(enable_tensor_transport=True, num_cpus=0)
class Actor:
    @ray.method(tensor_transport="nixl")
    def make(self, seed):
        return tensors(seed)

    def matches(self, got, seed):
        return all(torch.equal(a, b) for a, b in zip(got, tensors(seed), strict=True))

    def engine(self):
        from ray.experimental.rdt.util import get_tensor_transport_manager

        agent = get_tensor_transport_manager("NIXL").get_nixl_agent()
        return type(agent).__module__, sum(map(len, agent.get_new_notifs().values()))


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(shape, generator=generator) for shape in [(3,), (512, 1 + seed * 40)]]


def test_tensors_move_between_actors():
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", runtime_env={})
    try:
        ray.cloudpickle.register_pickle_by_value(__import__(__name__))
        source, sink = Actor.remote(), Actor.remote()
        # Each object is registered, read and freed, one by one and then all at once.
        for seed in range(20):
            assert ray.get(sink.matches.remote(source.make.remote(seed), seed))
        assert all(ray.get([sink.matches.remote(source.make.remote(seed), seed) for seed in range(20)]))
        assert ray.get(source.engine.remote()) == ("ferry._agent", 40)
    finally:
        ray.shutdown()
