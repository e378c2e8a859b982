machine: write_file
description: Creates or replaces a text file.

inputs:
  path: {type: string, description: A relative path}
  content: string
  append?: {type: boolean, description: Add to the end instead}

outputs:
  path: string
  bytes: {type: integer, description: Bytes written}

steps:
  - {id: write_file, call: "engine.stdlib_tools.files:write_file", with: "{{ input }}"}

verifies:
  - test: creates missing directories
    given: {path: out/a.txt, content: é}
    expect: {path: out/a.txt, bytes: 2}
    assert: ["files['out/a.txt'] == 'é'"]
  - test: appends
    given: {path: log.txt, content: two, append: true}
    files: {log.txt: "one "}
    assert: ["files['log.txt'] == 'one two'"]
  - test: never writes .git
    given: {path: .git/config, content: ""}
    expect_error: {kind: permission}
