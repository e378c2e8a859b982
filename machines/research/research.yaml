# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: research
description: Splits a question among specialists, and writes report.md from whatever they found within the budget.

inputs:
  question: string

outputs:
  report: string
  unanswered: [string]

# The specialists inherit these model aliases. Override one with `--model cheap=NAME`.
models:
  cheap: openai:gpt-5-mini
  strong: openai:gpt-5

permissions:
  write: [report.md]

steps:
  - id: plan
    model: strong
    ask: |
      Split this into a few questions, the most important first: {{ input.question }}
      The librarian finds facts in our documents. The analyst works out figures from them.
    returns:
      tasks:
        type: array
        minItems: 1
        maxItems: 5
        items: {fields: {question: string, specialist: {enum: [librarian, analyst]}}}

  # Only this step has a budget limit, so enough always remains to write the report.
  - id: findings
    budget: {model_calls: 12, tokens: 100000}
    for_each: steps.plan.tasks
    as: task
    do:
      - id: consult
        match: task.specialist
        when:
          librarian: {id: librarian, call: ./librarian.yaml, with: {question: "{{ task.question }}"}}
          analyst: {id: analyst, call: ./analyst.yaml, with: {question: "{{ task.question }}"}}
        catch: [budget, limit]
        on_error: continue
      - compute: {question: "{{ task.question }}", answer: "{{ steps.consult.answer }}"}

  - id: write
    model: strong
    system: Write a short report from these findings alone. Say what could not be found out.
    ask: |
      {{ input.question }}
      {% for finding in steps.findings %}
      - {{ finding.question }} {{ finding.answer | default('(not researched)') }}
      {% endfor %}

  - call: std/write_file
    with: {path: report.md, content: "{{ steps.write.text }}"}

  - compute:
      report: "{{ steps.write.text }}"
      unanswered: "{{ steps.findings | selectattr('answer', 'null') | map(attribute='question') }}"

verifies:
  - test: the strong model plans and writes, and the cheap one researches
    given: {question: "Should we buy the van?"}
    assuming:
      plan: &plan
        tasks:
          - {specialist: librarian, question: "What does it cost?"}
          - {specialist: analyst, question: "When does it pay off?"}
      librarian.search: {answer: It is 24000.}
      analyst.work_out: {answer: In 4 years.}
      write: {text: Buy it.}
    expect: {report: Buy it., unanswered: []}
    assert:
      - files['report.md'] == 'Buy it.'
      - "'In 4 years.' in calls.write[0].prompt"
      - calls.write[0].model == 'openai:gpt-5' and calls['librarian.search'][0].model == 'openai:gpt-5-mini'

  - test: reports what it has when the budget runs out
    given: {question: "Should we buy the van?"}
    assuming:
      plan: *plan
      librarian.search: {answer: It is 24000., $usage: {tokens: 100000}}
      write: {text: It costs 24000.}
    expect: {report: It costs 24000., unanswered: ["When does it pay off?"]}
    assert:
      - "'It is 24000.' in calls.write[0].prompt and '(not researched)' in calls.write[0].prompt"
