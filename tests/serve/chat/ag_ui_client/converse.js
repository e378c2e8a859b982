// Usage: node converse.js URL TOKEN TURNS. Prints the official client's state after each turn, as JSON.
import { HttpAgent } from "@ag-ui/client";

const [url, token, turns] = process.argv.slice(2);
const agent = new HttpAgent({ url, headers: { Authorization: `Bearer ${token}` } });
const states = [];

for (const turn of JSON.parse(turns)) {
  const parameters = {};
  if (typeof turn === "string") {
    agent.addMessage({ id: crypto.randomUUID(), role: "user", content: turn });
  } else {
    parameters.resume = agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: turn }));
  }
  let error = null;
  await agent.runAgent(parameters, {
    onRunErrorEvent({ event }) {
      error = event.message;
    },
  });
  states.push(structuredClone({ messages: agent.messages, interrupts: agent.pendingInterrupts, error }));
}
console.log(JSON.stringify(states));
