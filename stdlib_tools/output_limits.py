"""Constraints on the output of every standard tool."""

from engine.language import limits
from engine.language.errors import EngineError


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates in `text`, which stand for undecodable bytes and are invalid in JSON."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def check_output_size(size: int, subject: str, hint: str) -> None:
    """Raise a `tool` error naming `subject` and `hint` if `size` exceeds `limits.TOOL_OUTPUT_BYTES`."""
    if size > limits.TOOL_OUTPUT_BYTES:
        raise EngineError(
            "tool", f"{subject} is past the limit of {limits.TOOL_OUTPUT_BYTES // limits.MIB} MiB; {hint}"
        )
