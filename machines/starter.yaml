# yaml-language-server: $schema=../schemas/machine.schema.json
machine: starter
description: Sorts a customer's message, and drafts a reply unless it is spam.

inputs:
  message: string

outputs:
  topic: {enum: [billing, bug, question, spam]}
  reply?: string

steps:
  - id: sort
    ask: |
      What is the topic of this message from a customer?

      {{ input.message }}
    returns:
      topic: {enum: [billing, bug, question, spam]}

  - id: draft
    if: steps.sort.topic != 'spam'
    system: You work in customer support. Reply in two sentences at most.
    ask: "{{ input.message }}"

  - compute:
      topic: "{{ steps.sort.topic }}"
      reply: "{{ steps.draft.text }}"

# `engine test` runs these offline: `assuming` stubs the model's responses.
verifies:
  - test: a real message gets a reply
    given: {message: I was charged twice.}
    assuming:
      sort: {topic: billing}
      draft: {text: We will refund one charge.}
    expect: {topic: billing, reply: We will refund one charge.}
    assert:
      - "'charged twice' in calls.sort[0].prompt"

  - test: spam gets none
    given: {message: Buy cheap watches!}
    assuming:
      sort: {topic: spam}
    expect: {topic: spam, reply: null}
