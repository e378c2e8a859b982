# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: analyst
description: Works out a figure from the workspace's documents.

inputs:
  question: string

outputs:
  answer: string

steps:
  - id: work_out
    model: cheap
    system: Take your figures from the documents, and use the calculator for every sum.
    ask: "{{ input.question }}"
    tools: [std/glob, std/read_file, std/calculate]
    max_turns: 5
    returns: {answer: string}

verifies:
  - test: calculates, then answers
    given: {question: "When does the van pay off?"}
    assuming:
      work_out:
        - $call: {tool: calculate, with: {expression: 24000 / 6000}}
        - {answer: In 4 years.}
    assert: ["calls.calculate[0].output.result == 4"]
