"""These tests share one real Temporal server. Each test has its own task queue and workers."""

import os
import shutil
import subprocess
import uuid

import pytest

from support.cluster import ClusterHarness, find_free_port
from support.polling import wait_until

FAST_FAILOVER = "import engine.cluster.dispatch as dispatch; dispatch.HEARTBEAT_TIMEOUT *= 0.4"


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    executable = shutil.which("temporal")
    assert executable, "these tests need `temporal` on the PATH; see docs/cluster.md"
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    log_path = tmp_path_factory.mktemp("temporal") / "log"
    start_command = [executable, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    health_command = [executable, "operator", "namespace", "describe", "--namespace", "default", "--address", address]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    with log_path.open("w") as log, subprocess.Popen(start_command, stdout=log, stderr=log, env=environment) as server:
        try:
            wait_until(lambda: subprocess.run(health_command, capture_output=True, env=environment).returncode == 0)
            yield address
        finally:
            server.kill()


@pytest.fixture
def cluster(temporal_address, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-profile.toml"))
    monkeypatch.setenv("ENGINE_QUEUE", uuid.uuid4().hex)
    with ClusterHarness(temporal_address, FAST_FAILOVER) as harness:
        yield harness
