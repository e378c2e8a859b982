import os
import time
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from support.model_server import ModelServer

# The cloud credential chains must never query a metadata service. `google.auth` reads its variable at import time.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
for name in ("AZURE_TOKEN_CREDENTIALS", "AZURE_CLIENT_ID"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Start every test in an empty directory, with none of the developer's models, keys or collectors."""
    for name in ("ENGINE_MODEL", "ENGINE_HOME", "OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ENGINE_EMBEDDINGS", "none")  # the default model is a download
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that moves the event loop's clock forward by some seconds."""
    skipped_seconds = []
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped_seconds))
    return skipped_seconds.append


@pytest.fixture
def start_model_server(monkeypatch):
    """Yield a function that starts the default model with these stubs."""
    with ExitStack() as servers:

        def start_server(*responses):
            server = servers.enter_context(ModelServer(*responses))
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", "none")
            monkeypatch.setenv("ENGINE_MODEL", "openai:test")
            return server

        yield start_server
