"""A user's ASGI application in a uvicorn subprocess, on a free loopback port."""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx2

from support.polling import wait_until


@contextmanager
def serve_application(directory="."):
    """Serve `app:app` from `directory`, and yield a client for its `/chat` mount. The server is killed on exit."""
    options = ["--app-dir", directory, "--port", "0", "--no-access-log", "--timeout-keep-alive", "300"]
    with tempfile.NamedTemporaryFile() as log_file:
        read_log = Path(log_file.name).read_text
        process = subprocess.Popen([sys.executable, "-m", "uvicorn", "app:app", *options], stderr=log_file)
        try:
            wait_until(lambda: "http://127.0.0.1" in read_log() or process.poll() is not None)
            assert process.poll() is None, read_log()
            url = re.search(r"http://127\.0\.0\.1:\d+", read_log())[0]
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
            with httpx2.Client(base_url=f"{url}/chat", timeout=180, trust_env=False, limits=limits) as client:
                yield client
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in read_log(), read_log()
