# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: document_qa
description: Answers a question from the workspace's documents. Every quotation is checked against the passage it cites.

inputs:
  question: string

outputs:
  answer?: {type: string, description: Null if the documents do not say}
  citations:
    - fields: {path: string, page?: integer, line: integer, quote: string}
  skipped: {type: array, items: string, description: Why each unreadable file was not searched}

steps:
  - id: search
    call: std/search
    with: {query: "{{ input.question }}", limit: 4}

  - id: answer
    if: steps.search.passages
    system: >
      Answer from the passages alone. First copy the sentences that answer the question, word for word, each with its
      passage's number. Then answer in one sentence. If no passage has the answer, give no citations.
    ask: |
      {% for passage in steps.search.passages %}
      Passage {{ loop.index }}, from {{ passage.path }}:
      {{ passage.text }}

      {% endfor %}
      Question: {{ input.question }}
    returns:
      citations:
        type: array
        maxItems: 3
        items:
          fields:
            passage: {type: integer, enum: "{{ range(1, steps.search.passages | length + 1) | list }}"}
            quote: {type: string, minLength: 8}
      answer: string
    # The model is asked again, with this message, if it invents or alters a quotation.
    ensure:
      - for_each: output.citations
        that: >
          item.quote | trim and
          item.quote.split() | join(' ') in steps.search.passages[item.passage - 1].text.split() | join(' ')
        else: 'Passage {{ item.passage }} does not contain "{{ item.quote }}". Copy its words exactly.'

  # Positions come from the search, never from the model.
  - id: citations
    for_each: steps.answer.citations if steps.answer else []
    do:
      let:
        source: "{{ steps.search.passages[item.passage - 1] }}"
        quote: "{{ item.quote.split() | join(' ') }}"
        word_count: "{{ (source.text.split() | join(' ')).split(quote)[0].split() | length }}"
        remainder: "{{ source.text.split(null, word_count) | last }}"
      compute:
        path: "{{ source.path }}"
        page: "{{ source.page }}"
        line: "{{ source.line + source.text.count('\n') - remainder.count('\n') }}"
        quote: "{{ quote }}"

  - compute:
      answer: "{{ steps.answer.answer if steps.citations else null }}"
      citations: "{{ steps.citations }}"
      skipped: "{{ (steps.search.skipped or []) | map(attribute='reason') | list }}"

verifies:
  - test: asks again after an invented quotation, and cites the line of the real one
    given: {question: "How many days of leave do I get?"}
    files: &handbook
      leave.md: "# Leave\n\nEmployees have 27 days\nof leave a year.\n"
    assuming:
      answer:
        - &invented {citations: [{passage: 1, quote: Employees have 30 days}], answer: 30 days.}
        - {citations: [{passage: 1, quote: Employees have 27 days of leave}], answer: 27 days.}
    expect:
      answer: 27 days.
      citations: [{path: leave.md, page: null, line: 3, quote: Employees have 27 days of leave}]
    assert: ["'does not contain' in calls.answer[1].prompt"]

  - test: fails if the quotation is never corrected
    given: {question: "How many days of leave do I get?"}
    files: *handbook
    assuming: {answer: *invented}
    expect_error: {kind: model, message: does not contain}

  - test: discards an answer that has no citation
    given: {question: "Is sick leave paid?"}
    files: *handbook
    assuming: {answer: {citations: [], answer: Probably.}}
    expect: {answer: null, citations: []}

  - test: calls no model when nothing matches, and reports unreadable files
    given: {question: "Where can I park?"}
    files: {parking.pdf: not a PDF}
    expect: {answer: null}
    assert: ["'parking.pdf' in output.skipped[0]"]
