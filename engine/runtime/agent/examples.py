"""Selecting the few-shot examples for one execution of an `ask` step."""

from itertools import islice

from msgspec.structs import replace

from engine.language import nodes
from engine.language.values import Json, to_text
from engine.runtime.address import EXAMPLES_SUFFIX
from engine.runtime.effects import CallTool, ToolInvocation
from engine.runtime.example_set import Example, ExampleSet
from engine.runtime.scope import StepScope

_MAX_QUERY_LENGTH = 20_000  # the embedded model and BM25 read less than this


async def select_examples(step: nodes.AskStep, scope: StepScope, prompt: str) -> list[tuple[str, Json]]:
    """Return the redacted user message and answer of each example for the rendered `prompt`, in request order."""
    if not (spec := step.examples):
        return []
    example_set = scope.frame.program.example_sets[spec.position]
    redactor = scope.frame.run.redactor
    inputs = scope.variables["input"]
    query = redactor.redact(to_text(inputs.get(spec.input_column))) if example_set.renders_prompt else prompt
    own_indexes = example_set.list_own_indexes(query, inputs.values())
    if tool := example_set.ranking_tool:
        arguments = {
            "digest": example_set.reference.rpartition("@")[2],
            # The tool handler rejects an argument that contains the placeholder of a secret.
            "query": query[:_MAX_QUERY_LENGTH].replace("[secret ", "["),
            "count": spec.count,
            "excluded": own_indexes,
        }
        invocation = ToolInvocation(tool.name, example_set.reference, tool, arguments, scope.frame.permissions, True)
        effect = CallTool(scope.get_location(step, EXAMPLES_SUFFIX), invocation, idempotent=True)
        ranking = await scope.frame.run.handler.handle_effect(effect)
        indexes = ranking["indexes"][::-1]  # a model weights the example next to the prompt most
    else:
        excluded = set(own_indexes)
        row_count = len(example_set.examples)
        indexes = islice((index for index in range(row_count) if index not in excluded), min(spec.count, row_count))
    examples = (example_set.examples[index] for index in indexes)
    return [(_render_example(step, scope, example_set, row), redactor.redact(row.answer)) for row in examples]


def _render_example(step: nodes.AskStep, scope: StepScope, example_set: ExampleSet, example: Example) -> str:
    if not example_set.renders_prompt:
        return scope.frame.run.redactor.redact(example.text)
    variables = {**scope.variables, "input": scope.variables["input"] | example.inputs}
    return replace(scope, variables=variables).render_redacted(step.prompt)
