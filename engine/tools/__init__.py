"""Resolution of tool references to standard tools, other machines, Python functions and MCP servers."""
