machine: events
steps:
  - {id: agent, system: Use the calculator., ask: "Six sevens?", tools: [std/calculate], max_turns: 1}
  - {id: missing, call: std/read_file, with: {path: missing.txt}, on_error: continue}
  - {id: question, ask_person: "Which colour?", returns: {colour: string}}
  - {while: loop.n < 1, accumulate: {n: 0}, do: {compute: {n: "{{ loop.n + 1 }}"}}}
  - states: {only: {do: {run: flow}}}
  - {for_each: "[1]", do: {match: item, when: {1: {compute: one}}, otherwise: {compute: other}}}
  - parallel: [{id: branch, fail: Stopped., on_error: continue}]
  - do: {return: {colour: "{{ steps.question.colour }}"}}
flows:
  flow: {compute: {}}
