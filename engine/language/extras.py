"""The optional dependencies of this package."""

from importlib.util import find_spec

MODULES_BY_EXTRA = frozendict(
    anthropic=("anthropic",),
    azure=("azure.identity",),
    bedrock=("anthropic", "boto3"),
    local=("filelock", "gguf", "huggingface_hub", "numpy", "xllamacpp"),
    lsp=("pygls",),
    mcp=("mcp",),
    otel=("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
    search=("huggingface_hub", "model2vec_rs", "numpy"),
    serve=("ag_ui", "starlette", "sse_starlette", "uvicorn"),
    temporal=("temporalio",),
    vertex=("anthropic", "google.auth", "requests"),
)


def find_missing_module(extra: str) -> str | None:
    """Return the first module of `extra` that is not installed, or None. Only parent packages are imported."""
    for module in MODULES_BY_EXTRA[extra]:
        try:
            if find_spec(module) is None:
                return module
        except ModuleNotFoundError:  # its parent package
            return module
    return None
