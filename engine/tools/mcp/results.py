"""Conversion of an MCP tool's result to the output of a step."""

import msgspec
from mcp import types

from engine.language.limits import MIB
from engine.language.values import Json, to_text

# Every provider that accepts images accepts these types and sizes.
_IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_IMAGE_LENGTH = 5 * MIB  # in Base64
_MAX_IMAGE_COUNT = 20


def convert_result(result: types.CallToolResult) -> dict[str, Json]:
    """Return `result` as `{text, data}`, with `images` if it succeeded and has images that a model can read."""
    data = msgspec.json.decode(msgspec.json.encode(result.structured_content))  # the SDK accepts NaN
    lines = []
    images: list[Json] = []
    for block in result.content:
        if not result.is_error and len(images) < _MAX_IMAGE_COUNT and (image := _convert_image(block)):
            images.append(image)
            lines.append(f"[image {len(images)}: {image['media_type']}]")
        else:
            lines.append(_render_block(block))
    return {"text": "\n".join(lines) or to_text(data), "data": data} | ({"images": images} if images else {})


def _convert_image(block: types.ContentBlock) -> dict[str, Json] | None:
    match block:
        case (
            types.ImageContent(mime_type=media_type, data=data)
            | types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=str(media_type), blob=data))
        ) if media_type in _IMAGE_MEDIA_TYPES and 0 < len(data) <= _MAX_IMAGE_LENGTH:
            return {"media_type": media_type, "data": data}
    return None


def _render_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[link: {block.uri}]"
        case types.EmbeddedResource():
            return f"[binary resource left out: {block.resource.uri}]"
    return f"[{block.type} left out: {block.mime_type}]"
