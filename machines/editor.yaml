# yaml-language-server: $schema=../schemas/machine.schema.json
machine: editor
description: Drafts a short text and has it criticised, until the critic accepts it or the drafts run out.

inputs:
  brief: string
  max_words: {type: integer, default: 50, minimum: 1}
  max_drafts: {type: integer, default: 3, minimum: 1, maximum: 5}

outputs:
  text: string
  drafts: integer
  state: {enum: [accepted, unfinished]}

steps:
  - id: edit
    accumulate: {text: "", notes: "", drafts: 0}
    max_iterations: 11  # five drafts, five reviews and the final state
    states:
      draft:
        do:
          # The writer keeps a conversation, so it sees its earlier drafts. The critic has no history.
          - id: write
            conversation: writer
            system: Reply with the text alone, in at most {{ input.max_words }} words.
            ask: "{{ 'Revise it. ' ~ loop.notes if loop.drafts else input.brief }}"
          - compute: {text: "{{ steps.write.text }}", drafts: "{{ loop.drafts + 1 }}"}
        next:
          # Counting needs no model.
          - {if: loop.text | wordcount <= input.max_words, to: critique}
          - to: too_long

      too_long:
        do:
          compute: {notes: "It has {{ loop.text | wordcount }} words, which is too many."}
        next:
          - {if: loop.drafts < input.max_drafts, to: draft}
          - to: unfinished

      critique:
        do:
          id: judge
          ask: |
            Brief: {{ input.brief }}
            Text: {{ loop.text }}

            Say in one sentence what the text lacks, if anything, and whether it meets the brief.
          returns: {notes: string, meets_brief: boolean}
        next:
          - {if: steps.judge.meets_brief, to: accepted}
          - {if: loop.drafts < input.max_drafts, to: draft}
          - to: unfinished

      accepted: {}
      unfinished: {}

verifies:
  - test: revises after the critic's notes
    given: {brief: Announce that the library opens on Sundays.}
    assuming:
      write: [{text: The library opens more.}, {text: The library now opens on Sundays.}]
      judge: [{notes: Name the day., meets_brief: false}, {notes: "", meets_brief: true}]
    expect: {text: The library now opens on Sundays., drafts: 2, state: accepted}
    assert:
      - "'opens more' in calls.write[1].prompt and 'Name the day.' in calls.write[1].prompt"
      - "'opens more' not in calls.judge[1].prompt"

  - test: a long draft never reaches the critic
    given: {brief: A slogan for tea., max_words: 2, max_drafts: 2}
    assuming:
      write: {text: Tea is a drink.}
    expect: {drafts: 2, state: unfinished}
    assert:
      - "'It has 4 words' in calls.write[1].prompt"
      - calls.judge == []

  - test: a critic that is never content does not keep it going
    given: {brief: A slogan for tea.}
    assuming:
      write: {text: Steep happy.}
      judge: {notes: Dull., meets_brief: false}
    expect: {text: Steep happy., drafts: 3, state: unfinished}
