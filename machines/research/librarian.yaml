# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: librarian
description: Finds a fact in the workspace's documents.

inputs:
  question: string

outputs:
  answer: string

steps:
  - id: search
    model: cheap
    system: Answer from the documents alone, and name the file.
    ask: "{{ input.question }}"
    tools: [std/glob, std/grep, std/read_file]
    max_turns: 5
    returns: {answer: string}

verifies:
  - test: searches, then answers
    given: {question: "What does the van cost?"}
    files: {van.md: The van costs 24000.}
    assuming:
      search:
        - $call: {tool: grep, with: {pattern: van}}
        - {answer: "24000, says van.md."}
    assert: ["'costs 24000' in calls.search[1].prompt"]
