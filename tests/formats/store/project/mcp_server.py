"""A minimal MCP server on standard input and output, with one tool: `echo`."""

import json
import sys

TOOL = {"name": "echo", "description": "Returns its text.", "inputSchema": {"type": "object"}}

for line in sys.stdin:
    request = json.loads(line)
    match request["method"]:
        case "initialize":
            server = {"name": "local", "version": "1"}
            version = request["params"]["protocolVersion"]
            response = {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}}
        case "tools/list":
            response = {"result": {"tools": [TOOL]}}
        case "tools/call":
            response = {"result": {"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]}}
        case _:
            response = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)
