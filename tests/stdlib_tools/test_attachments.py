from base64 import b64decode

import pytest

from engine.language import limits
from engine.stdlib_tools.attachments import attach

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.mark.parametrize(
    ("content", "media_type"),
    [
        (PNG, "image/png"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "image/jpeg"),
        (b"GIF89a\1\0", "image/gif"),
        (b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (b"%PDF-1.7\n", "application/pdf"),
        (b"\xef\xbb\xbf\r\n%PDF-1.4\n", "application/pdf"),
    ],
)
def test_media_type_is_detected_from_content(harness, content, media_type):
    harness.write_files({"in/scan.txt": content})
    output = harness.call_tool(attach, path="in/scan.txt")
    assert (output["name"], output["media_type"], b64decode(output["data"])) == ("scan.txt", media_type, content)


@pytest.mark.parametrize("content", [b"", b"About %PDF-1.7", b"RIFF\0\0\0\0WAVE"])
def test_unsupported_file_types_are_rejected(harness, content):
    harness.write_files({"a.png": content})
    assert "not a PNG" in harness.assert_error(attach, path="a.png").message


def test_attachment_size_limit_is_enforced(harness):
    harness.write_files(
        {"fits.png": PNG.ljust(limits.ATTACHMENT_BYTES), "over.png": PNG.ljust(limits.ATTACHMENT_BYTES + 1)}
    )
    assert len(harness.call_tool(attach, path="fits.png")["data"]) < limits.TOOL_OUTPUT_BYTES
    assert "10 MiB" in harness.assert_error(attach, path="over.png").message


def test_directory_or_missing_path_is_an_error(harness):
    harness.write_files({"in/chart.png": PNG})
    assert "a directory" in harness.assert_error(attach, path="in").message
    assert "in/chart.png" in harness.assert_error(attach, path="chart.png").message


@pytest.mark.parametrize("path", ["../a.png", "in/.env.png", "store/a.png", "other/a.png"])
def test_read_permissions_apply(harness, path):
    harness.write_files({path: PNG})
    harness.set_permissions(read=("in/**", "store/**"))
    harness.assert_permission_denied(attach, path=path)
