"""Control-flow diagrams of machines: `builder` creates the graph, `labels` its text, and `mermaid` renders it."""
