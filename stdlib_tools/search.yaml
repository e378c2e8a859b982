machine: search
description: Finds the passages of files and documents that best match a query.

inputs:
  query: {type: string, maxLength: 10000, description: Keywords or a question}
  glob?: {type: string, description: "Only these files, such as *.py"}
  limit?: {type: integer, minimum: 1, maximum: 100, description: "The most passages, 5 by default"}
  embeddings?: {type: string, description: "The embedding model: local, provider:name, or none"}

outputs:
  passages:
    - fields: {path: string, line: integer, page?: integer, text: string, score: number}
  skipped?:
    - fields: {path: string, reason: string}

steps:
  - {id: search, call: "engine.stdlib_tools.retrieval:search", with: "{{ input }}"}

verifies:
  - test: finds the words of an identifier
    given: {query: "What is the retry limit?"}
    files: {src/client.js: "\nconst maxRetryLimit = 3;\n", notes.md: Nothing relevant.}
    assert:
      - output.passages | map(attribute='path') | list == ['src/client.js']
      - output.passages[0].line == 2
  - test: never searches secrets or ignored files
    given: {query: key}
    files: {.env: KEY=1, .gitignore: build/, build/out.txt: key}
    expect: {passages: []}
  - test: reports a damaged document
    given: {query: key}
    files: {report.pdf: not a PDF}
    assert: ["output.skipped[0].path == 'report.pdf'"]
