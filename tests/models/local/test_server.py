import asyncio
import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace

import pytest

from engine.language.errors import UsageError
from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
from engine.models.local import server as local_server
from support.machines import write_test_file
from support.model_requests import cancel_after_events, collect_events, make_request, send_request, send_requests
lazy from engine.models.local.download import fetch_weights

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL = ModelSpec(f"local:{REPOSITORY}")
UNBOUNDED_MODEL = ModelSpec(SMALL_MODEL.name, max_tokens=8000, extra={"ignore_eos": True})
CITY_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
SCRIPT = """
import asyncio, contextlib, signal, sys
from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
from engine.runtime.model import Message, ModelRequest

def print_event(event):
    print(type(event).__name__, flush=True)

async def main():
    spec = ModelSpec(sys.argv[1], max_tokens=int(sys.argv[2]), extra={"ignore_eos": True})
    async with contextlib.aclosing(ProviderRouter()) as router:
        for _ in range(2):
            request = ModelRequest(spec, None, [Message("user", "Count.")])
            print_event(await router.complete_request(request, print_event))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main())
"""


def start_process(max_tokens):
    command = [sys.executable, "-c", SCRIPT, SMALL_MODEL.name, str(max_tokens)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def weights_path():
    return fetch_weights(REPOSITORY)


def test_missing_extra_error_suggests_install_or_hosted_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[local\]".*hosted model'):
        ProviderRouter().validate_model(ModelSpec("local"))


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("local:models/a.gguf", "does not exist"), ("local:llama", "ORG/REPO"), ("local:a/b/../c.gguf", "does not exist")],
)
def test_invalid_weights_source_is_an_error(name, expected_message):
    assert expected_message in send_request(ModelSpec(name))[-1].message


def test_defaults_do_not_override_explicit_settings():
    assert local_server.apply_defaults(ModelSpec("local")) == ModelSpec("local", 0, 1024)
    assert local_server.apply_defaults(ModelSpec("local", 0.5, 9)) == ModelSpec("local", 0.5, 9)


@pytest.mark.model
def test_output_matches_schema_costs_nothing_and_caches_prompt():
    request = make_request(SMALL_MODEL, "What is the capital of France?", schema=CITY_SCHEMA)
    first, second = (events[-1] for events in send_requests(request, request))
    assert json.loads(first.message.text) == {"city": "Paris"}
    assert first.usage.cost == 0
    assert second.usage.cached_tokens >= second.usage.input_tokens - 1


@pytest.mark.model
@pytest.mark.parametrize(("name", "api"), [("openai:x", "responses"), ("anthropic:x", None)])
def test_server_supports_responses_and_messages_formats(monkeypatch, name, api):
    endpoint = asyncio.run(local_server.ensure_server(SMALL_MODEL))
    monkeypatch.setenv("LOCAL_KEY", endpoint.key)

    def get_answer(max_tokens):
        spec = ModelSpec(name, 0, max_tokens, endpoint.url, "LOCAL_KEY", api)
        return send_request(spec, "What is the capital of France?")[-1]

    assert "Paris" in get_answer(200).message.text
    assert "token limit" in get_answer(2).message


@pytest.mark.model
def test_prompt_exceeding_context_is_too_long():
    assert send_request(SMALL_MODEL, "word " * 9000)[-1].too_long


@pytest.mark.model
def test_server_requires_api_key():
    endpoint = asyncio.run(local_server.ensure_server(SMALL_MODEL))
    assert endpoint.url.startswith("http://127.0.0.1:")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(f"{endpoint.url}/chat/completions", b"{}")


@pytest.mark.model
def test_cancelling_request_frees_model(weights_path):
    async def main():
        async with aclosing(ProviderRouter()) as router:
            await cancel_after_events(3, router, make_request(UNBOUNDED_MODEL))
            return await asyncio.wait_for(collect_events(router, make_request(SMALL_MODEL, schema=CITY_SCHEMA)), 30)

    assert "city" in asyncio.run(main())[-1].message.text


@pytest.mark.model
def test_weights_load_from_local_file(weights_path):
    assert "city" in send_request(ModelSpec(f"local:{weights_path}"), schema=CITY_SCHEMA)[-1].message.text


@pytest.mark.model
def test_invalid_gguf_file_is_an_error():
    Path("broken.gguf").write_text("not weights")
    assert "a complete GGUF file" in send_request(ModelSpec("local:broken.gguf"))[-1].message


@pytest.mark.model
def test_small_model_notice_is_emitted_once_and_stderr_is_empty(weights_path):
    process = start_process(max_tokens=2)
    stdout, stderr = process.communicate(timeout=60)
    assert (stdout.split().count("Notice"), stderr, process.returncode) == (1, "", 0)


@pytest.mark.model
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("last_event", ["Notice", "TextDelta"])
def test_interrupted_process_exits_cleanly(weights_path, last_event):
    process = start_process(max_tokens=8000)
    assert f"{last_event}\n" in process.stdout
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)


@pytest.mark.model
def test_concurrent_processes_create_one_cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    for process in [start_process(max_tokens=1), start_process(max_tokens=1)]:
        assert "TextDelta" in process.communicate(timeout=600)[0]
    cached_files = [path.name for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert cached_files == ["SmolLM2-135M-Instruct.gguf"]


@pytest.mark.model
def test_process_exits_cleanly_while_a_timed_out_prompt_is_evaluated(weights_path):
    script = f"""if True:
        import asyncio, engine
        from engine.language.nodes import ModelSpec
        from engine.models.local.server import ensure_server

        asyncio.run(ensure_server(ModelSpec({SMALL_MODEL.name!r})))
        print(engine.load("case.yaml").run(model={SMALL_MODEL.name!r}).output["error"]["kind"])
    """
    write_test_file(f"steps: [{{ask: {'word ' * 7000}, timeout: 2s, on_error: continue}}]")
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout) == (0, "timeout\n")


@pytest.mark.model
def test_download_is_rejected_if_the_disk_is_too_full(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(UsageError, match=r"needs 0\.4 GB .* only 0\.1 GB is free"):
        fetch_weights(f"{REPOSITORY}:Q4_0")
