# yaml-language-server: $schema=../schemas/machine.schema.json
machine: file_explorer
description: Answers a question about a codebase, with a hand-written reason, dispatch, observe loop.

inputs:
  question: string
  max_iterations: {type: integer, default: 4, minimum: 1, maximum: 100}

outputs:
  answer?: string
  files_read: [string]
  iterations: integer

steps:
  - id: explore
    while: not loop.done
    accumulate: {done: false, history: [], files: [], answer: null, count: 0}
    do: {run: think_act}

  - compute:
      answer: "{{ loop.answer }}"
      files_read: "{{ loop.files }}"
      iterations: "{{ loop.count }}"

flows:
  think_act:
    # The model starts with a search, and must give its best answer in the last iteration.
    - id: reason
      let:
        actions: >-
          {{ ['respond'] if loop.count + 1 >= input.max_iterations
          else ['respond', 'search', 'read_file'] if loop.history else ['search'] }}
      system: |
        You answer a question about a codebase. Choose one action:
        - search: the argument is a few keywords from the question.
        - read_file: the argument is PATH:LINE, to see the lines from there.
        - respond: the argument is the answer, with the exact name or value. Respond as soon as a result shows it.
      # The history only grows, so the model's prompt cache covers all but its latest entry.
      ask: |
        Question: {{ input.question }}
        {% for entry in loop.history %}

        Result of {{ entry.action }} {{ entry.argument }}:
        {{ entry.observation }}
        {% endfor %}
        {% if loop.history %}

        Question: {{ input.question }}
        {% endif %}
      returns:
        action: {enum: "{{ actions }}"}
        argument: string

    # A tool error is passed to the model instead of failing the run.
    - id: act
      match: steps.reason.action
      on_error:
        compute: {text: "Error: {{ error.message }}", paths: []}
      when:
        search:
          - id: search
            call: std/search
            with: {query: "{{ steps.reason.argument if loop.history else input.question }}", limit: 3}
          - compute:
              text: |-
                {% for passage in steps.search.passages %}
                From {{ passage.path }}:{{ passage.line }}
                {{ passage.text }}
                {% else %}
                Nothing matches.
                {% endfor %}
              paths: "{{ steps.search.passages | map(attribute='path') }}"
        read_file:
          - id: read
            let: {location: "{{ steps.reason.argument.partition(':') }}"}
            call: std/read_file
            with: {path: "{{ location[0] }}", offset: "{{ [location[2] | int(1), 1] | max }}", limit: 40}
          - compute:
              text: "{{ steps.read.content }}"
              paths: ["{{ steps.reason.argument.partition(':')[0] }}"]
      otherwise:
        compute: {text: "", paths: []}

    - id: observe
      let:
        responded: "{{ steps.reason.action == 'respond' }}"
      compute:
        done: "{{ responded or loop.count + 1 >= input.max_iterations }}"
        answer: "{{ steps.reason.argument if responded else null }}"
        history: "{{ loop.history + [steps.reason | merge({'observation': steps.act.text})] }}"
        files: "{{ (loop.files + steps.act.paths) | unique(case_sensitive=true) }}"
        count: "{{ loop.count + 1 }}"

verifies:
  - test: searches, reads on, then answers
    given: {question: "Where is the parser?"}
    files: {docs/NOTES.md: The parser has moved., docs/MOVES.md: "2026\nTo lang/v3."}
    assuming:
      reason:
        - {action: search, argument: parser}
        - {action: read_file, argument: "docs/MOVES.md:2"}
        - {action: respond, argument: In lang/v3.}
    expect: {answer: In lang/v3., iterations: 3}
    assert:
      - "'The parser has moved.' in calls.reason[1].prompt"
      - "'To lang/v3.' in calls.reason[2].prompt"
      - "'docs/MOVES.md' in output.files_read"

  - test: shows the model a failed read, and does not count it as read
    given: {question: "What is the key?"}
    files: {.env: KEY=1}
    assuming:
      reason:
        - {action: search, argument: key}
        - {action: read_file, argument: .env}
        - {action: respond, argument: I may not read that.}
    expect: {files_read: [], iterations: 3}
    assert:
      - "'is private' in calls.reason[2].prompt"

  - test: must give its best answer at the iteration limit
    given: {question: "Anything?", max_iterations: 2}
    assuming:
      reason:
        - {action: search, argument: anything}
        - {action: respond, argument: Probably not.}
    expect: {answer: Probably not., iterations: 2}
