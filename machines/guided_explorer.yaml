# yaml-language-server: $schema=../schemas/machine.schema.json
machine: guided_explorer
description: >
  Answers a question about a directory. The machine searches, and the model only reads a few passages at a time and
  cites one of their files, so even the embedded model can do it.

inputs:
  question: string
  glob: {type: string, default: "**", description: The files to search}

outputs:
  answer?: string
  source?: {type: string, description: The file that the answer came from}

steps:
  - id: explore
    accumulate: {passages: [], answer: null, source: null}
    max_iterations: 4 # the search, two reads and a final state
    states:
      search:
        do:
          id: search
          call: std/search
          with: {query: "{{ input.question[:10000] }}", glob: "{{ input.glob }}", limit: 6}
        next:
          - {if: loop.passages, to: read}
          - to: gave_up

      read:
        do:
          - id: read
            system: >-
              Answer the question from the passages, in one complete sentence that restates the question.
              If they do not say, answer "unknown".
            ask: |
              {% for passage in loop.passages[:3] %}
              From {{ passage.path }}:
              {{ passage.text }}

              {% endfor %}
              Question: {{ input.question }}
            returns:
              sentence: string
              path: {enum: "{{ loop.passages[:3] | map(attribute='path') }}"}
          - let:
              is_unknown: "{{ steps.read.sentence | regex_search('(?i)^unknown|not (say|specif|mention|provide|state)') }}"
            compute:
              answer: "{{ null if is_unknown else steps.read.sentence }}"
              source: "{{ null if is_unknown else steps.read.path }}"
              passages: "{{ loop.passages[3:] }}"
        next:
          - {if: loop.answer, to: answered}
          - {if: loop.passages, to: read}
          - to: gave_up

      answered: {}
      gave_up: {}

  - compute: {answer: "{{ loop.answer }}", source: "{{ loop.source }}"}

verifies:
  - test: shows the passages that match the question, and cites one
    given: {question: "Which port does the server use?"}
    files:
      config.toml: "[app]\nserver_port = 8443\n"
      logo.txt: nothing here
    assuming:
      read: {sentence: It uses port 8443., path: config.toml}
    expect: {answer: It uses port 8443., source: config.toml}
    assert:
      - "'8443' in calls.read[0].prompt"

  - test: reads further passages when the first do not say, and then gives up
    given: {question: "Which port?"}
    assuming:
      search:
        passages:
          - {path: a.md, line: 1, text: first, score: 4}
          - {path: a.md, line: 9, text: second, score: 3}
          - {path: a.md, line: 20, text: third, score: 2}
          - {path: b.md, line: 1, text: fourth, score: 1}
      read: [{sentence: unknown, path: a.md}, {sentence: The text does not say., path: b.md}]
    expect: {answer: null, source: null}
    assert:
      - "'fourth' not in calls.read[0].prompt"
      - "'fourth' in calls.read[1].prompt"

  - test: asks no model when nothing matches
    given: {question: "Who likes bananas?"}
    expect: {answer: null, source: null}
