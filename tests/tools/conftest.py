import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shop_url():
    command = [sys.executable, Path(__file__).parent / "servers/shop.py", "--http"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()
