machine: grep
description: Finds the lines of files that match a pattern.

inputs:
  pattern: {type: string, description: "A regular expression; start with (?i) to ignore case"}
  glob?: {type: string, description: "Only these files, such as *.py"}

outputs:
  matches:
    - fields: {path: string, line: integer, text: string}
  document_matches?:
    - fields: {path: string, page?: integer, line: integer, text: string}
  skipped?:
    - fields: {path: string, reason: string}

steps:
  - {id: grep, call: "engine.stdlib_tools.search:grep", with: "{{ input }}"}

verifies:
  - test: gives the path, number and text of each line
    given: {pattern: "^def ", glob: "*.py"}
    files: {src/a.py: "import os\ndef main():\n", notes.md: "def is a keyword\n"}
    expect: {matches: [{path: src/a.py, line: 2, text: "def main():"}]}
  - test: never searches secrets
    given: {pattern: KEY, glob: .env}
    files: {.env: KEY=1}
    expect: {matches: []}
  - test: explains a broken pattern
    given: {pattern: "main("}
    expect_error: {kind: tool, message: backslash}
