from contextlib import ExitStack

import pytest

from support.batches import ECHO, get_prompt
from support.machines import write_test_file
from support.model_server import ModelServer


@pytest.fixture
def start_model_server(monkeypatch):
    """Write a machine, and yield a function that starts its default model, which echoes by default."""
    with ExitStack() as servers:

        def start_server(*responses):
            server = servers.enter_context(ModelServer(*responses or [get_prompt]))
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", "none")
            monkeypatch.setenv("ENGINE_MODEL", "openai:test")
            return server

        write_test_file(ECHO)
        yield start_server
