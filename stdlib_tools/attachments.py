"""Loads an image or a PDF for the `attach` key of an `ask` step. This tool has no `std/` name."""

import re
from base64 import b64encode

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.values import Json
from engine.runtime.tool import ToolContext, ToolMetadata, define_standard_tool

from .files import check_read_permission, require_file
from .output_limits import replace_surrogates
from .workspace import Workspace, WorkspacePath, translate_os_errors

_SIGNATURES = frozendict(
    {
        "image/png": rb"\x89PNG\r\n\x1a\n",
        "image/jpeg": rb"\xff\xd8\xff",
        "image/gif": rb"GIF8[79]a",
        "image/webp": rb"RIFF.{4}WEBP",
        "application/pdf": rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-",
    }
)


@define_standard_tool(ToolMetadata("read", check_read_permission, read_only=True, hermetic=True, binary_output=True))
def attach(context: ToolContext, path: str) -> Json:
    """Reads an image or a PDF."""
    target = Workspace(context, "read").resolve_file(path)
    with translate_os_errors(target):
        require_file(context, target)
        with target.path.open("rb") as file:
            data = file.read(limits.ATTACHMENT_BYTES + 1)
    media_type = _detect_media_type(target, data)
    if len(data) > limits.ATTACHMENT_BYTES:
        max_mib = limits.ATTACHMENT_BYTES // limits.MIB
        raise EngineError(
            "tool", f"`{target}` is past the limit of {max_mib} MiB for an attachment; shrink or split it"
        )
    return {"name": replace_surrogates(target.path.name), "media_type": media_type, "data": b64encode(data).decode()}


def _detect_media_type(target: WorkspacePath, data: bytes) -> str:
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return media_type
    hint = "read text with `std/read_file`, and put it in the prompt"
    raise EngineError("tool", f"`{target}` is not a PNG, JPEG, GIF, WebP or PDF file; {hint}")
