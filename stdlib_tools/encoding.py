"""Detects a text file's encoding: UTF-8, or the UTF-16 or UTF-32 with a byte order mark (BOM) that Windows writes."""

from pathlib import Path

BOM = "\ufeff"
_BOM_CODECS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # the UTF-16-LE BOM is a prefix of UTF-32-LE's
_CODEC_BY_BOM = frozendict({BOM.encode(codec): codec for codec in _BOM_CODECS})


def detect_encoding(data: bytes) -> str:
    """Return the codec for a file that starts with `data`. The codec neither strips nor adds the BOM."""
    return next((codec for bom, codec in _CODEC_BY_BOM.items() if data.startswith(bom)), "utf-8")


def detect_file_encoding(path: Path) -> str:
    """Return the codec for the file at `path`. Raises `OSError` if it is unreadable."""
    with path.open("rb") as file:
        return detect_encoding(file.read(4))
