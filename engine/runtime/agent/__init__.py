"""The agent loop of an `ask` step: tool protocols, output parsing and history compaction."""
