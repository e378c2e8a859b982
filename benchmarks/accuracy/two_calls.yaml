machine: two_calls
inputs: {question: string}
steps:
  - id: agent
    ask: "{{ input.question }}"
    tools: ["./tools.py:get_price", "./tools.py:get_supplier", "./tools.py:get_phone_extension", std/calculate]
    max_turns: 6
  - compute: {answer: "{{ steps.agent.text }}"}
