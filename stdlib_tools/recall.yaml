machine: recall
description: Finds saved notes that share a word with the query, best first.

inputs:
  query: {type: string, maxLength: 100000}
  scope?: {type: string, maxLength: 1000, description: The scope that the notes were saved in}
  limit?: {type: integer, minimum: 1, maximum: 1000, description: "The most notes, 10 by default"}

outputs:
  memories: [{fields: {id: integer, text: string}}]

steps:
  - {id: recall, call: "engine.stdlib_tools.memory:recall", with: "{{ input }}"}

verifies:
  - test: finds nothing before anything is saved
    given: {query: tea}
    expect: {memories: []}
  - test: refuses a limit of nothing
    given: {query: tea, limit: 0}
    expect_error: {kind: input}
