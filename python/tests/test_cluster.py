"""Discovery and metrics, which Python programs switch on from the environment."""

import os
import socket
import subprocess
import urllib.request

import pytest
from test_behaviour import Side, run, until

import ferry


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def read_from(us, peer):
    run(us.agent, us.agent.initialize_xfer("READ", us.descs(0), peer.descs(1), peer.name))
    assert (us.memory[0] == peer.memory[1]).all()


def test_a_listener(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    port = free_port()
    host, visitor = Side(1, enable_listen_thread=True, listen_port=port), Side(2)
    visitor.agent.fetch_remote_metadata(host.name, "127.0.0.1", port)
    read_from(visitor, host)
    visitor.agent.send_local_metadata("127.0.0.1", port)
    read_from(host, visitor)
    visitor.agent.invalidate_local_metadata("127.0.0.1", port)
    assert not host.agent.check_remote_metadata(visitor.name)
    with pytest.raises(ferry.nixlInvalidParamError, match="different secret"):
        Side(3, secret="another long secret").agent.fetch_remote_metadata(host.name, "127.0.0.1", port)


@pytest.fixture
def etcd(monkeypatch, tmp_path):
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    flags = {"listen-client-urls": url, "advertise-client-urls": url, "data-dir": tmp_path / "data"}
    flags |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", url)
    with subprocess.Popen([os.environ["FERRY_TEST_ETCD"], *(f"--{k}={v}" for k, v in flags.items())]) as server:
        yield
        server.kill()


def test_etcd(etcd):
    us, peer = Side(1, timeout=60), Side(2, timeout=60)
    peer.agent.send_partial_agent_metadata(peer.registered, label="kv")
    us.agent.fetch_remote_metadata(peer.name, label="kv")
    read_from(us, peer)
    peer.agent.invalidate_local_metadata()
    until(lambda: not us.agent.check_remote_metadata(peer.name))
    us.agent.close()
    peer.agent.close()


def test_metrics_take_the_next_free_port(monkeypatch):
    with socket.create_server(("127.0.0.1", port := free_port() % 10000 + 20000)):
        monkeypatch.setenv("FERRY_METRICS", f"127.0.0.1:{port}")
        us, peer = Side(1), Side(2)
    us.agent.add_remote_agent(peer.agent.get_agent_metadata())
    read_from(us, peer)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port + 1}/metrics").read().decode()
    assert f'ferry_bytes_total{{agent="{us.name}",backend="shm",peer="{peer.name}"}} 1000' in page
