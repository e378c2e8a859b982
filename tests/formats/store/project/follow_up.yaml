machine: follow_up
steps:
  - {id: reply, ask: "And then?", conversation: main}
  - {call: std/recall, with: {query: sevens, scope: sums}}
