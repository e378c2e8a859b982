"""An MCP server whose only tool has a root `anyOf` in its input schema, and returns an image."""

import json
import sys

BRANCHES = [
    {"properties": {size: {"type": "number"}, "color": {"type": "string"}}, "required": [size]}
    for size in ("radius", "side")
]


def handle_request(method, params):
    if method == "initialize":
        server_info = {"name": "union", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server_info}
    if method == "tools/list":
        return {"tools": [{"name": "draw", "inputSchema": {"type": "object", "anyOf": BRANCHES}}]}
    if method == "tools/call":
        arguments = " ".join(f"{name}={value}" for name, value in sorted(params["arguments"].items()))
        image = {"type": "image", "mimeType": "image/png", "data": "aW1hZ2U="}
        return {"content": [{"type": "text", "text": f"drew {arguments}"}, image]}
    return None


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = handle_request(request["method"], request.get("params"))
        response = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)
