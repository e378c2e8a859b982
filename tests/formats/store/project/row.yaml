machine: row
inputs: {name: string}
model: {name: "openai:stub", temperature: 0.5, max_tokens: 100}
steps:
  - {id: greet, ask: "Greet {{ input.name }}."}
  - {id: confirm, if: input.name == 'Bo', ask_person: "Send it?"}
  - compute: {greeting: "{{ steps.greet.text }}"}
