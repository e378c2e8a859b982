"""The prompt templates that the runtime sends to models."""

REPAIR = "Your answer was not accepted:\n{reasons}\nAnswer again, in full."
LAST_TURN = "You can use no more tools for this request. Give your final answer now, from what you have found."
OBSERVATION = "Observation: {result}"
EDITED_CALL = "The user changed these arguments before approving the call: {edits}\n{result}"
TRANSFER_TOOL = "Transfer the conversation to the agent `{name}`, which then answers the user. {description}"
TRANSFERRED = "The conversation is transferred. You are now the agent `{name}`: continue with the user's request."
ALREADY_TRANSFERRED = "an earlier call in this turn has already transferred the conversation"
NO_MORE_TRANSFERS = "the limit `max_handoffs` is reached; answer the user yourself"

# These complete an unfinished turn in a session. They are stored, and a cancellation finds the first two by their text.
PAUSED_RESULT = "No result yet: the call is pending, for example until a person approves it. Do not make it again."
PAUSED_TURN = "[This request is paused and still pending. It will continue separately.]"
STOPPED_RESULT = "No result: the request was stopped before this call returned. It may or may not have taken effect."
STOPPED_TURN = "[This request was stopped before it was finished.]"

TRUNCATION_NOTICE = "\n[{count:,} characters left out]\n"

# Without an example, a small model either answers immediately or never stops calling tools.
JSON_PROTOCOL = """\
Work step by step. In each step, either call one tool or give the answer. Get facts and figures from the tools.
Tools:
{tools}
- {answer_tool}(answer: {answer_type}): Give the answer, once an observation has it.

An example, with other tools:
User: How long is the Seine in miles?
You: {{"action": {{"tool": "find_length", "arguments": {{"river": "Seine"}}}}}}
Observation: 777
You: {{"action": {{"tool": "to_miles", "arguments": {{"kilometres": 777}}}}}}
Observation: 483
You: {{"action": {{"tool": "{answer_tool}", "arguments": {{"answer": {example}}}}}}}"""

TEXT_PROTOCOL = """\
You can use these tools:
{tools}

To use one, reply in this form and then stop:
Thought: what you need next
Action: the tool's name
Action Input: its arguments, as a JSON object

You will be told the result as an Observation. When you know the answer, reply:
Thought: why you are done
Final Answer: {answer}

An example, with other tools:
Question: How long is the Seine in miles?
Thought: I need its length first.
Action: find_length
Action Input: {{"river": "Seine"}}
Observation: 777
Thought: Now I need that in miles.
Action: to_miles
Action Input: {{"kilometres": 777}}
Observation: 483
Thought: That is all I need.
Final Answer: {example}"""
EXAMPLE_TEXT = "The Seine is 483 miles long."
EXAMPLE_OBJECT = {"miles": 483}  # for a step with `returns`
TEXT_ANSWER = "the answer"
TEXT_JSON_ANSWER = "JSON that matches this JSON Schema: {schema}"

SUMMARISE = """\
Summarise this conversation so that it can go on without the original. Keep the requests, decisions, names, figures \
and results that may still matter. Be brief."""
SUMMARY = "A summary of the conversation so far:\n{summary}"
