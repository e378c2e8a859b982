"""The proxy environment variables."""

import os
import re
from urllib.parse import urlsplit
lazy from urllib.request import proxy_bypass

from engine.language.errors import UsageError

_LOOPBACK_URL_PATTERN = re.compile(r"http://(localhost|127(\.\d+){3}|\[::1\])(:|/|$)")
_SUPPORTED_SCHEMES = ("http", "https", "socks5", "socks5h")


def is_loopback_url(url: str) -> bool:
    """Return whether `url` is plain HTTP on this host's loopback interface, which a proxy cannot reach."""
    return bool(_LOOPBACK_URL_PATTERN.match(url))


def read_proxy_schemes() -> dict[str, str]:
    """Return the URL scheme of each proxy variable in effect, by the variable's name. Lower-case names win."""
    schemes = {}
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        variable = name if name in os.environ else name.upper()
        if url := os.environ.get(variable):
            schemes[variable] = url.partition("://")[0].lower() if "://" in url else "http"
    return schemes


def find_proxy_variable(url: str) -> str | None:
    """Return the name of the variable whose proxy receives the requests for `url`, or None if they are direct."""
    parts = urlsplit(url)
    names = (name for name in read_proxy_schemes() if name.lower() in (f"{parts.scheme}_proxy", "all_proxy"))
    variable = next(names, None)
    return variable if variable and not is_loopback_url(url) and not proxy_bypass(parts.netloc) else None


def validate_proxy_variables(url: str) -> None:
    """Raise `UsageError` if a proxy variable has a scheme that prevents requests to `url`."""
    if is_loopback_url(url) or "*" in (os.environ.get("no_proxy"), os.environ.get("NO_PROXY")):
        return
    for variable, scheme in read_proxy_schemes().items():
        if scheme not in _SUPPORTED_SCHEMES:  # the message omits the URL, which may contain a password
            raise UsageError(f"unsupported proxy URL in {variable}: its scheme must be {', '.join(_SUPPORTED_SCHEMES)}")
