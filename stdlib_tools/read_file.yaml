machine: read_file
description: Reads a text file.

inputs:
  path: {type: string, description: A relative path}
  offset?: {type: integer, minimum: 0, description: "The first line, counted from 1"}
  limit?: {type: integer, minimum: 0, description: How many lines}

outputs:
  content: string

steps:
  - {id: read_file, call: "engine.stdlib_tools.files:read_file", with: "{{ input }}"}

verifies:
  - test: reads a whole file
    given: {path: a.txt}
    files: {a.txt: "one\ntwo\n"}
    expect: {content: "one\ntwo\n"}
  - test: reads some lines
    given: {path: a.txt, offset: 2, limit: 1}
    files: {a.txt: "one\ntwo\nthree\n"}
    expect: {content: "two\n"}
  - test: suggests a near file
    given: {path: parser.py}
    files: {src/parser.py: ""}
    expect_error: {kind: tool, message: "did you mean `src/parser.py`?"}
  - test: never reads secrets
    given: {path: .env}
    files: {.env: KEY=1}
    expect_error: {kind: permission}
