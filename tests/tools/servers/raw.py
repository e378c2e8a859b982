"""An MCP server that uses the older `initialize` handshake. It avoids the SDK, to start quickly and to inject faults.

The first argument selects a fault mode. The server appends its own and its child's process IDs to the file `pids`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

mode = sys.argv[1]
OBJECT_SCHEMA = {"type": "object"}
PAIR_SCHEMA = {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}
DRAFT_7_SCHEMA = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
TOOLS = [
    {"name": "get_info", "inputSchema": OBJECT_SCHEMA, "annotations": {"readOnlyHint": True}},
    {"name": "echo", "inputSchema": DRAFT_7_SCHEMA | {"properties": {"pair": PAIR_SCHEMA, "note": {"default": None}}}},
    {"name": "invalid_schema", "inputSchema": OBJECT_SCHEMA | {"properties": {"a": {"type": "text"}}}},
    {"name": "dangling_ref", "inputSchema": OBJECT_SCHEMA | {"properties": {"a": {"$ref": "#/$defs/nothing"}}}},
    {"name": "invalid_output", "inputSchema": OBJECT_SCHEMA, "outputSchema": OBJECT_SCHEMA | {"required": ["total"]}},
    *(
        {"name": name, "inputSchema": OBJECT_SCHEMA}
        for name in ("crash", "invalid_json", "invalid_content", "oversized", "hang", "rpc_error")
    ),
]


def record_pid(pid):
    with Path("pids").open("a") as pid_file:
        print(pid, file=pid_file)


def call_tool(name, arguments):
    match name:
        case "get_info":
            arguments = {"args": sys.argv[1:], "cwd": str(Path.cwd()), "env": dict(os.environ)}
        case "crash":
            print("noise\n" * 50_000 + "the disk is full", file=sys.stderr, flush=True)
            os._exit(3)
        case "invalid_json":
            return print("<html>", flush=True)
        case "invalid_content":
            return {"result": {"content": 7}}
        case "oversized":
            while True:
                sys.stdout.write("x" * 65536)
        case "hang":
            return Path("waiting").touch()
        case "rpc_error":
            return {"error": {"code": -32603, "message": "not today"}}
    return {"result": {"content": [], "structuredContent": arguments}}


def handle_request(method, params):
    if method == "initialize":
        server_info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "raw", "version": "1"}}
        return {"result": server_info | {"protocolVersion": "2025-06-18"}}
    if method == "tools/list":
        start = 0 if mode == "endless_pages" else int(params.get("cursor", 0))
        pagination = {"nextCursor": str(start + 4)} if start + 4 < len(TOOLS) else {}
        return {"result": {"tools": TOOLS[start : start + 4]} | pagination}
    if method == "tools/call":
        return call_tool(params["name"], params.get("arguments", {}))
    return {"error": {"code": -32601, "message": "no such method"}}


record_pid(os.getpid())
print("raw server, ready", flush=True)
if mode == "exit_on_start":
    sys.exit(f"the token {os.environ.get('TOKEN')} is wrong")
if mode == "ignore_sigterm":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if mode in ("spawn_child", "ignore_sigterm"):
    record_pid(subprocess.Popen(["sleep", "60"]).pid)
for request in map(json.loads, sys.stdin):
    if (
        "id" in request
        and mode != "unresponsive"
        and (response := handle_request(request["method"], request.get("params") or {}))
    ):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | response), flush=True)
if mode == "ignore_sigterm":
    time.sleep(60)
