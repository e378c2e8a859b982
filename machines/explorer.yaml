# yaml-language-server: $schema=../schemas/machine.schema.json
machine: explorer
description: Answers a question about a codebase, in one step. `file_explorer.yaml` writes the same loop out by hand.

inputs:
  question: string

outputs:
  answer: string
  files_read: [string]

steps:
  - id: explore
    system: You explore code. Search it, and read what you need, before you answer.
    ask: "{{ input.question }}"
    tools: [std/search, std/glob, std/grep, std/read_file]
    max_turns: 8
    returns: {answer: string, files_read: [string]}

verifies:
  - test: searches, reads, then answers
    given: {question: "Where is the parser?"}
    files: {docs/NOTES.md: "The parser has moved.\nIt is in lang/parser3."}
    assuming:
      explore:
        - $call: {tool: grep, with: {pattern: has moved}}
        - $call: {tool: read_file, with: {path: docs/NOTES.md}}
        - {answer: In lang/parser3., files_read: [docs/NOTES.md]}
    expect: {answer: In lang/parser3., files_read: [docs/NOTES.md]}
    assert:
      - "'docs/NOTES.md' in calls.explore[1].prompt"
      - "'lang/parser3' in calls.explore[2].prompt"

  - test: a refused read is something for the model to see
    given: {question: "What is the key?"}
    files: {.env: KEY=swordfish}
    assuming:
      explore:
        - $call: {tool: read_file, with: {path: .env}}
        - {answer: I may not read that., files_read: []}
    assert:
      - "'Error' in calls.explore[1].prompt"
      - "'swordfish' not in calls.explore[1].prompt"

  - test: a model that goes round in circles is stopped
    given: {question: "Anything?"}
    assuming:
      explore: {$call: {tool: glob, with: {pattern: "*"}}}
    expect_error: {kind: limit, step: explore}
