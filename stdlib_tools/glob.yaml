machine: glob
description: Finds files by name.

inputs:
  pattern: {type: string, description: "Such as **/*.py (any depth) or src/*.{js,ts}"}

outputs:
  paths: [string]

steps:
  - {id: glob, call: "engine.stdlib_tools.search:glob", with: "{{ input }}"}

verifies:
  - test: finds files at any depth, sorted
    given: {pattern: "**/*.py"}
    files: {src/b.py: "", src/a.py: "", top.py: "", README.md: ""}
    expect: {paths: [src/a.py, src/b.py, top.py]}
  - test: leaves out secrets and hidden directories
    given: {pattern: "**"}
    files: {.env: KEY=1, .venv/lib.py: "", a.txt: ""}
    expect: {paths: [a.txt]}
  - test: stays in the workspace
    given: {pattern: "../*"}
    expect_error: {kind: permission}
