machine: list_dir
description: Lists a folder.

inputs:
  path?: {type: string, description: "A relative path; the top folder by default"}

outputs:
  entries:
    - fields:
        name: string
        type: {enum: [file, directory, other]}
        size: {type: integer, description: Bytes of a file}

steps:
  - {id: list_dir, call: "engine.stdlib_tools.search:list_dir", with: "{{ input }}"}

verifies:
  - test: lists files and directories, but no secrets
    files: {src/a.py: "", notes.md: hello, .env: KEY=1}
    expect:
      entries:
        - {name: notes.md, type: file, size: 5}
        - {name: src, type: directory, size: 0}
  - test: suggests a near directory
    given: {path: source}
    files: {sources/a.py: ""}
    expect_error: {kind: tool, message: "did you mean `sources`?"}
