"""Serving machines as an HTTP API, as MCP tools, and in a web UI."""

lazy from engine.serve.chat.app import ChatApp
lazy from engine.serve.chat.users import User

__all__ = ["ChatApp", "User"]
