"""Validates hosts and IP addresses against the `http` allowlists."""

from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

lazy from yarl import URL

from engine.language.diagnostics import format_names
from engine.language.errors import EngineError
from engine.runtime.permissions import Permissions

_IPV4_EMBEDDING_NETWORKS = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))  # mapped, and NAT64


def validate_host(permissions: Permissions, url: URL) -> None:
    """Raise a `permission` error if `permissions` reject `url`, as far as that is decidable without a DNS lookup."""
    host = _normalize_host(url)
    for allowlist in permissions.get_allowlists("http"):
        if not any(_matches_entry(entry, url) for entry in allowlist):
            allowed = format_names(allowlist) or "nothing"
            authority = url.host_port_subcomponent
            raise EngineError("permission", f"`{authority}` is not in the `http` list, which allows {allowed}")
    with suppress(ValueError):  # a hostname; its addresses are validated at connection time
        validate_address(permissions, url, "127.0.0.1" if host.rpartition(".")[2] == "localhost" else host)


def validate_address(permissions: Permissions, url: URL, address: str) -> None:
    """Raise a `permission` error if `address` is not public and the root machine does not list the host of `url`.

    Only the root machine can allow a private address, because a called machine can only restrict permissions.
    """
    rule = permissions.rules["http"][0]
    is_explicitly_allowed = isinstance(rule, tuple) and any(
        "*" not in entry and _matches_entry(entry, url) for entry in rule
    )
    if not is_explicitly_allowed and not is_public_address(address):
        hint = f'to reach it, list it by name: `permissions: {{http: ["{url.host_subcomponent}"]}}`'
        raise EngineError("permission", f"`{url.host}` is a loopback or private address; {hint}")


def is_public_address(address: str) -> bool:
    """Return whether `address` is a global unicast address. Raises `ValueError` if it is not an IP address."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.is_site_local:
            return False
        ip = (
            IPv4Address(ip.packed[-4:])
            if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS)
            else ip.sixtofour or ip
        )
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


def _matches_entry(entry: str, url: URL) -> bool:
    """Return whether `url` matches `entry`, which is `host`, `*.host` or `*`, with an optional `:port`."""
    if entry.count(":") > 1 and "[" not in entry:
        entry = f"[{entry}]"
    is_wildcard = entry.startswith("*")
    try:
        entry_url = URL(f"//{'x' + entry[1:] if is_wildcard else entry}")
    except ValueError:
        return False
    if entry_url.raw_path != "/" or entry_url.explicit_port not in (None, url.port):
        return False
    if is_wildcard:
        suffix = _normalize_host(entry_url)[1:]
        return suffix[:1] in ("", ".") and _normalize_host(url).endswith(suffix)
    return _normalize_host(url) == _normalize_host(entry_url)


def _normalize_host(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")
