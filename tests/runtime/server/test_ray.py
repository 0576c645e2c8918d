"""The manual's Ray Serve config, on a local cluster."""

import json
import pkgutil
import socket
import urllib.request
from contextlib import suppress

import pytest
import yaml
from support import TEXT, documented, eventually
from support.server import REALTIME, Server
from websockets.exceptions import ConnectionClosed, InvalidStatus


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": free})
        yield free
    finally:
        ray.shutdown()


def test_two_replicas_go_on_serving_when_one_is_killed(cpu_bundle, port):
    import ray
    from ray import serve

    (config,) = yaml.safe_load(documented("serving.md", "yaml"))["applications"]
    arguments = config["args"] | {"bundle": str(cpu_bundle), "device": "cpu"}
    serve.run(pkgutil.resolve_name(config["import_path"])(arguments), name=config["name"])

    def speak():
        body = json.dumps({"input": TEXT, "response_format": "pcm", "seed": 1, "min_frames": 4, "max_frames": 4})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/v1/audio/speech", body.encode(), timeout=120
        ) as response:
            return response.read()

    def answers():
        with suppress(OSError):
            return speak()

    wanted = speak()
    assert (len(wanted), [speak() for _ in range(8)]) == (4 * 3840, [wanted] * 8)
    with Server(port).socket() as agent:
        agent.say("a", TEXT, min_frames=4, max_frames=4)
        assert len(agent.hear()) == len(wanted)
        agent.say("a", "a" * 2**17)
        with pytest.raises(ConnectionClosed, match="1009"):
            agent.receive()
    with Server(port).socket(REALTIME) as agent:
        agent.respond("...")
        assert agent.hear()
    with pytest.raises(InvalidStatus, match="403"), Server(port).socket(origin="https://example.org"):
        pass
    replicas = [item for item in ray.util.list_named_actors(all_namespaces=True) if "SERVE_REPLICA" in item["name"]]
    assert len(replicas) == 2
    ray.kill(ray.get_actor(**replicas[0]))
    eventually(answers)
    assert [speak() for _ in range(8)] == [wanted] * 8
