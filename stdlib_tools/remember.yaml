machine: remember
description: Saves a note for later runs.

inputs:
  text: {type: string, minLength: 1, maxLength: 100000}
  scope?: {type: string, maxLength: 1000, description: A scope to share with other machines and sessions}

outputs:
  id: integer

steps:
  - {id: remember, call: "engine.stdlib_tools.memory:remember", with: "{{ input }}"}

verifies:
  - test: gives each note an id
    given: [{text: Likes tea.}, {text: Lives by the sea.}]
    expect: {id: 2}
  - test: keeps a repeated note once
    given: [{text: Likes tea.}, {text: Lives by the sea.}, {text: Likes tea.}]
    expect: {id: 1}
  - test: keeps it again in another scope
    given: [{text: Likes tea.}, {text: Likes tea., scope: work}]
    expect: {id: 2}
