machine: agent
description: Calls one tool for as long as the model asks it to.
steps:
  - system: You are a careful adder.
    ask: Keep adding one, with the tool.
    tools: {add: {call: "workload:add", idempotent: true}}
    max_turns: 1000
