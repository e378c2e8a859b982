import subprocess
import sys
from pathlib import Path

import genai_prices
import pytest

from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
from support.model_requests import get_result
from support.model_server import DONE, make_chunk, make_stream, make_text_response
from support.wire_formats import make_message_item, make_messages_stream, make_responses_stream, make_text_block


def get_list_price(model, **counts):
    cost = float(genai_prices.calc_price(genai_prices.Usage(**counts), model).total_price)
    assert cost > 0
    return cost


def make_usage_stream(**usage):
    return make_stream(make_chunk("stop", content="ok"), {"usage": usage}, DONE)


def test_cache_reads_use_their_own_rate():
    usage = {"input_tokens": 1000, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 900}}
    cost = get_result(
        make_responses_stream(make_message_item("ok"), usage=usage),
        name="openai:gpt-5-mini",
        settings={"api": "responses"},
    ).usage.cost
    assert cost == get_list_price("gpt-5-mini", input_tokens=1000, output_tokens=5, cache_read_tokens=900)
    assert cost < get_list_price("gpt-5-mini", input_tokens=1000, output_tokens=5)


def test_cache_writes_use_their_own_rates():
    usage = {
        "input_tokens": 0,
        "cache_creation_input_tokens": 900,
        "cache_creation": {"ephemeral_1h_input_tokens": 400},
    }
    cost = get_result(
        make_messages_stream(make_text_block("ok"), usage=usage), name="anthropic:claude-sonnet-4-6"
    ).usage.cost
    cache_writes = {"cache_write_tokens": 900, "cache_write_1h_tokens": 400}
    assert cost == get_list_price("claude-sonnet-4-6", input_tokens=900, output_tokens=5, **cache_writes)


def test_truncated_response_has_cost():
    cost = get_result(make_text_response("Half", "length"), name="openai:gpt-5-mini").usage.cost
    assert cost == get_list_price("gpt-5-mini", input_tokens=10, output_tokens=5)


@pytest.mark.parametrize(
    ("name", "response", "cost"),
    [
        ("openai:gpt-5-mini", make_usage_stream(prompt_tokens=1, completion_tokens=1, cost=7), 7),
        ("ollama:x", make_usage_stream(), 0),
        ("openai:gpt-5-mini", make_usage_stream(), None),
        (
            "openai:gpt-5-mini",
            make_usage_stream(prompt_tokens=1, completion_tokens=1, prompt_tokens_details={"cached_tokens": 9}),
            None,
        ),
        ("groq:unheard-of", "ok", None),
    ],
    ids=["reported", "free", "no counts", "inconsistent counts", "unlisted"],
)
def test_cost_without_price_list(name, response, cost):
    assert get_result(response, name=name).usage.cost == cost


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        *[(ModelSpec(name), True) for name in ("local", "ollama:x", "openrouter:any/thing", "openai:gpt-5-mini")],
        *[(ModelSpec(name), True) for name in ("gemini:gemini-2.5-flash", "deepseek:deepseek-chat")],
        (ModelSpec("openai:grok-4", base_url="https://api.x.ai/v1"), True),
        (ModelSpec("openai:gpt-oss-120b", base_url="http://localhost:8000/v1"), False),
        (ModelSpec("openai:unheard-of"), False),
        (ModelSpec("local", fallback=(ModelSpec("groq:unheard-of"),)), False),
    ],
)
def test_is_priced_requires_no_api_key(spec, expected):
    assert ProviderRouter().is_priced(spec) is expected


def test_self_hosted_model_imports_neither_prices_nor_anthropic():
    script = """
import sys
from support.model_requests import get_result
print(get_result("ok").message.text, *{"genai_prices", "anthropic"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True) == "ok\n"
