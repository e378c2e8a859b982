"""Per-provider settings."""

from collections.abc import Mapping
from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.language.values import Json

type Cloud = Literal["aws", "azure", "google"]


class ProviderProfile(Struct, frozen=True, kw_only=True):
    """The defaults of one provider, and the ways in which it deviates from its wire format."""

    url: str | None = None  # the default base URL
    url_variable: str | None = None  # the environment variable that overrides `url`
    url_suffix: str = ""  # the path that the value of `url_variable` conventionally omits
    default_port: int | None = None  # applies if the value of `url_variable` is only a hostname
    key_variable: str | None = None
    cloud: Cloud | None = None  # whose credential chain authenticates requests that have no API key
    api: str = "chat"
    official_api: str | None = None  # overrides `api` on the host of `url`
    timeout_factor: float = 1  # multiplies the timeouts of the retry policy
    unsupported_features: frozenset[str] = frozenset()  # known in advance; others are learned from error responses
    reasoning_field: str | None = None  # the message field in which a model's reasoning is sent back to it
    # The Chat Completions fields for a `reasoning` level. An unlisted level is sent as `reasoning_effort`.
    effort_fields: Mapping[str, dict[str, Json]] = frozendict(max={"reasoning_effort": "high"})
    turn_defaults: dict[str, Json] = {}  # fields required on every turn with tool calls, even from another model
    call_defaults: dict[str, Json] = {}  # fields required on the first tool call of such a turn
    call_id_pattern: str = "[A-Za-z0-9_-]{1,40}"  # another model's tool call IDs are replaced unless they match
    truncates_prompts: bool = False  # silently drops the part of a prompt that exceeds the context window
    headers: dict[str, str] = {}
    abbreviates_schemas: bool = False  # prompt evaluation is slow enough to justify an abbreviated schema
    price_list_id: str | None = None  # the provider ID in `genai-prices`
    priced_model_pattern: str = ""  # matches the start of the model names to which the price list applies on any host
    is_free: bool = False
    reports_cost: bool = False


_OPENAI_EFFORT_FIELDS: dict[str, dict[str, Json]] = {"max": {"reasoning_effort": "xhigh"}}
_GEMINI_PROFILE = ProviderProfile(
    price_list_id="google",
    call_defaults={"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}},
)

PROFILES = frozendict(
    openai=ProviderProfile(
        url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        key_variable="OPENAI_API_KEY",
        official_api="responses",
        effort_fields=_OPENAI_EFFORT_FIELDS,
        reasoning_field="reasoning_content",
        price_list_id="openai",
        priced_model_pattern=r"gpt-(?!oss)|o\d|chatgpt-|codex-|text-embedding-",
    ),
    anthropic=ProviderProfile(
        url="https://api.anthropic.com/v1",
        url_variable="ANTHROPIC_BASE_URL",
        url_suffix="/v1",
        key_variable="ANTHROPIC_API_KEY",
        api="messages",
        price_list_id="anthropic",
        priced_model_pattern="claude-",
    ),
    azure=ProviderProfile(
        url_variable="AZURE_OPENAI_ENDPOINT",
        url_suffix="/openai/v1",
        key_variable="AZURE_OPENAI_API_KEY",
        api="responses",
        cloud="azure",
        effort_fields=_OPENAI_EFFORT_FIELDS,
        price_list_id="azure",
        reasoning_field="reasoning_content",
    ),
    bedrock=ProviderProfile(
        api="messages",
        url_variable="ANTHROPIC_BEDROCK_BASE_URL",
        key_variable="AWS_BEARER_TOKEN_BEDROCK",
        cloud="aws",
        price_list_id="aws",
    ),
    deepseek=ProviderProfile(
        url="https://api.deepseek.com",
        key_variable="DEEPSEEK_API_KEY",
        price_list_id="deepseek",
        unsupported_features=frozenset({"json_schema"}),
        reasoning_field="reasoning_content",
        turn_defaults={"reasoning_content": ""},
        effort_fields={"none": {"thinking": {"type": "disabled"}}},
    ),
    gemini=replace(
        _GEMINI_PROFILE, url="https://generativelanguage.googleapis.com/v1beta/openai", key_variable="GEMINI_API_KEY"
    ),
    groq=ProviderProfile(url="https://api.groq.com/openai/v1", key_variable="GROQ_API_KEY", price_list_id="groq"),
    mistral=ProviderProfile(
        url="https://api.mistral.ai/v1",
        key_variable="MISTRAL_API_KEY",
        price_list_id="mistral",
        call_id_pattern="[A-Za-z0-9]{9}",
        unsupported_features=frozenset({"stream_options"}),  # the last chunk always has the usage
        effort_fields={level: {"reasoning_effort": "high"} for level in ("low", "medium", "max")},
    ),
    ollama=ProviderProfile(
        url="http://localhost:11434/v1",
        url_variable="OLLAMA_HOST",
        url_suffix="/v1",
        default_port=11434,
        timeout_factor=5,
        reasoning_field="reasoning",
        truncates_prompts=True,
        is_free=True,
    ),
    openrouter=ProviderProfile(
        url="https://openrouter.ai/api/v1",
        key_variable="OPENROUTER_API_KEY",
        reasoning_field="reasoning",
        reports_cost=True,
        effort_fields={
            **{level: {"reasoning": {"effort": level}} for level in ("none", "low", "medium", "high")},
            "max": {"reasoning": {"effort": "xhigh"}},
        },
    ),
    vertex=replace(_GEMINI_PROFILE, url_variable="GOOGLE_VERTEX_BASE_URL", url_suffix="/v1", cloud="google"),
    xai=ProviderProfile(url="https://api.x.ai/v1", key_variable="XAI_API_KEY", price_list_id="x-ai"),
)
_VERTEX_CLAUDE_PROFILE = ProviderProfile(
    api="messages", url_variable="ANTHROPIC_VERTEX_BASE_URL", url_suffix="/v1", cloud="google", price_list_id="google"
)

# The embedded server needs no timeout: it runs as long as the process, and `max_tokens` bounds every response.
# llama.cpp closes the connection after a stream without announcing it in a header.
LOCAL_PROFILE = ProviderProfile(
    timeout_factor=inf,
    unsupported_features=frozenset({"tool images"}),
    reasoning_field="reasoning_content",
    effort_fields={
        effort: {"chat_template_kwargs": {"enable_thinking": effort != "none"}}
        for effort in ("none", "low", "medium", "high", "max")
    },
    headers={"Connection": "close"},
    abbreviates_schemas=True,
    is_free=True,
)


def find_profile(model_name: str) -> ProviderProfile | None:
    """Return the profile for `model_name`, which is `provider:name`, or None if there is no such provider."""
    if model_name.startswith("vertex:claude"):
        return _VERTEX_CLAUDE_PROFILE
    return PROFILES.get(model_name.partition(":")[0])
