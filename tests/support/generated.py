"""Valid machines for Hypothesis, a fake backend to run them against, and a reference evaluator for their results.

A machine is plain data. Each of its steps outputs `{n: integer}`, and its expressions are also valid Python. Each `ask`
and `call` sends a request, `STEP LOOP-INDEXES... VALUE FAILURES`, whose first FAILURES attempts fail. Concurrent
branches never send the same request, so no response depends on timing.
"""

import asyncio
import contextvars
import itertools
import json
import random
import re
import zlib
from collections import Counter
from typing import NamedTuple

from hypothesis import strategies as st

import engine
from support.machines import write_test_file

INPUTS = {"seed": 3}


@st.composite
def generate_machines(draw, depth=3, races=False):
    """With `races`, an error may escape a concurrent branch and cancel its siblings, so timing can change the run."""
    generator = _MachineGenerator(draw, races)
    steps = generator.generate_body(_GenerationScope(depth, values=("input.seed",), indexes=()))
    if generator.has_retried_block:  # the reference evaluator repeats every call of a retried block
        for call in generator.calls:
            call["idempotent"] = True
    flows = {"flows": generator.flows} if generator.flows else {}
    return {"machine": "generated", "inputs": {"seed": "integer"}, "steps": steps, **flows}


def load_generated_machine(machine):
    return engine.load(write_test_file(json.dumps(machine, indent=1), "generated.json").rename("generated.yaml"))


class _GenerationScope(NamedTuple):
    depth: int
    values: tuple  # integer expressions that are in scope
    indexes: tuple  # the indexes of the enclosing loops

    def with_values(self, *values, index=None):
        indexes = (index,) if index else ()
        return _GenerationScope(self.depth, self.values + values + indexes, self.indexes + indexes)


def _build_compute_step(**fields):
    return {"compute": {name: f"{{{{ {expression} }}}}" for name, expression in fields.items()}}


class _MachineGenerator:
    def __init__(self, draw, races):
        self.draw = draw
        self.races = races
        self.flows = {}
        self.calls = []
        self.has_retried_block = False
        self.names = (f"s{number}" for number in itertools.count())

    def draw_option(self, *options):
        return self.draw(st.sampled_from(options))

    def generate_expression(self, scope):
        return f"({scope.values[-1]} + 2 * {self.draw_option(*scope.values)})"

    def generate_body(self, scope, **extra_fields):
        steps = []
        for _ in range(self.draw_option(1, 2)):
            steps.append(self.generate_step(scope))
            scope = scope.with_values(f"(steps.{steps[-1]['id']}.n or 0)")
        return [*steps, _build_compute_step(n=self.generate_expression(scope), **extra_fields)]

    def generate_branch(self, scope):
        step = {"id": next(self.names), "do": self.generate_body(scope)}
        return step if self.races else step | {"on_error": _build_compute_step(n=-1)}

    def generate_step(self, scope):
        block_generators = (
            (
                self.generate_for_each,
                self.generate_parallel,
                self.generate_while,
                self.generate_states,
                self.generate_match,
                self.generate_flow,
            )
            if scope.depth
            else ()
        )
        generate_verb = self.draw_option(*block_generators, self.generate_ask, self.generate_call)
        name = next(self.names)
        inner = scope._replace(depth=max(scope.depth - 1, 0))
        step = {"id": name, **generate_verb(name, inner)}
        if self.draw_option(False, False, False, True):
            step["if"] = f"{self.generate_expression(scope)} % 3 != 0"
        if retry := self.draw_option(None, None, 2, {"attempts": 3, "delay": 0.0001}):
            step["retry"] = retry
            self.has_retried_block |= generate_verb in block_generators
        if timeout := self.draw_option(None, None, "1h"):
            step["timeout"] = timeout
        if handler := self.draw_option(None, "continue", "body"):
            step["on_error"] = "continue" if handler == "continue" else self.generate_call("h" + name, inner)
        self.calls += [call for call in (step, step.get("on_error")) if isinstance(call, dict) and "call" in call]
        return step

    def generate_request(self, name, scope):
        values = " ".join(f"{{{{ {value} }}}}" for value in (*scope.indexes, self.generate_expression(scope)))
        return f"{name} {values} {self.draw_option(0, 0, 0, 0, 1, 2)}"

    def generate_ask(self, name, scope):
        return {"ask": self.generate_request(name, scope), "returns": {"n": "integer"}}

    def generate_call(self, name, scope):
        return {"call": "support.generated:send_request", "with": {"request": self.generate_request(name, scope)}}

    def generate_for_each(self, name, scope):
        count = self.draw_option(2, 3, 0)
        item = f"{name}_item"
        loop_id = f"{name}_each"
        loop = {"id": loop_id, "for_each": f"range({count})", "as": item, "concurrency": self.draw_option(2, 3, 1)}
        total = " + ".join(["0", *(f"{index + 1} * steps.{loop_id}[{index}].n" for index in range(count))])
        return {
            "do": [loop | {"do": self.generate_branch(scope.with_values(index=item))}, _build_compute_step(n=total)]
        }

    def generate_parallel(self, name, scope):
        left, right = self.generate_branch(scope), self.generate_branch(scope)
        total = f"steps.{left['id']}.n + 2 * steps.{name}_both.{right['id']}.n"
        return {"do": [{"id": f"{name}_both", "parallel": [left, right]}, _build_compute_step(n=total)]}

    def generate_iteration(self, name, scope):
        return self.generate_body(scope.with_values("loop.n", index=f"loop.{name}"), **{name: f"loop.{name} + 1"})

    def generate_while(self, name, scope):
        test = f"loop.{name} < {self.draw_option(2, 1, 0)}"
        return {"while": test, "accumulate": {name: 0, "n": 1}, "do": self.generate_iteration(name, scope)}

    def generate_states(self, name, scope):
        transitions = [
            {"if": f"loop.{name} < {self.draw_option(1, 3)}", "to": self.draw_option("ping", "pong")},
            {"to": "end"},
        ]
        ping = {"do": self.generate_iteration(name, scope), "next": "pong"}
        pong = {"do": self.generate_iteration(name, scope._replace(depth=0)), "next": transitions}
        return {"accumulate": {name: 0, "n": 1}, "states": {"ping": ping, "pong": pong, "end": {}}}

    def generate_match(self, _, scope):
        subject = f"'even' if {self.generate_expression(scope)} % 2 == 0 else 'odd'"
        return {"match": subject, "when": {"even": self.generate_body(scope)}, "otherwise": self.generate_body(scope)}

    def generate_flow(self, name, scope):
        self.flows[f"{name}_flow"] = self.generate_body(scope)
        return {"do": [{"id": f"{name}_first", "run": f"{name}_flow"}, {"run": f"{name}_flow"}]}


class RequestFailedError(Exception):
    """A request to the `FakeBackend` failed as scripted."""


_current_backend = contextvars.ContextVar("backend")


class FakeBackend:
    """The model and the tool of a generated machine. `timing_seed` determines each response's delay."""

    def __init__(self, timing_seed=0):
        self.request_counts = Counter()
        self._delays = random.Random(timing_seed)
        _current_backend.set(self)

    def handle_request(self, request):
        self.request_counts[request] += 1
        if self.request_counts[request] <= int(request.split()[-1]):
            raise RequestFailedError(request)
        return {"n": zlib.crc32(request.encode()) % 10}

    async def handle_request_after_delay(self, request):
        for _ in range(self._delays.randrange(8)):
            await asyncio.sleep(0)
        return self.handle_request(request)

    async def stream(self, request):
        yield engine.Done(
            engine.Message("assistant", json.dumps(await self.handle_request_after_delay(request.messages[0].text)))
        )


async def send_request(request: str) -> dict:
    """Pass `request` to the most recently created `FakeBackend`."""
    return await _current_backend.get().handle_request_after_delay(request)


def compute_expected_result(machine, backend):
    """Evaluate `machine` sequentially, without the interpreter. Raises `RequestFailedError` if it fails."""
    names = {"input": _AttributeDict(INPUTS), "steps": _AttributeDict(), "loop": _AttributeDict()}
    return _ReferenceEvaluator(machine.get("flows"), backend).evaluate_body(machine["steps"], names)


class _AttributeDict(dict):
    __getattr__ = dict.get


class _ReferenceEvaluator:
    def __init__(self, flows, backend):
        self.flows = flows
        self.backend = backend

    def evaluate_body(self, body, names):
        for step in body if isinstance(body, list) else [body]:
            output = self.evaluate_step(step, names) if eval(step.get("if", "True"), {}, names) else {}
            names["steps"][step.get("id")] = output = _AttributeDict(output) if isinstance(output, dict) else output
        return output

    def evaluate_step(self, step, names):
        retry = step.get("retry", 1)
        for _ in range(retry if isinstance(retry, int) else retry["attempts"]):
            try:
                return self.evaluate_verb(step, names)
            except RequestFailedError as error:
                failure = error
        if "on_error" not in step:
            raise failure
        return {} if step["on_error"] == "continue" else self.evaluate_body(step["on_error"], names)

    def evaluate_verb(self, step, names):
        match step:
            case {"ask": request} | {"with": {"request": request}}:
                return self.backend.handle_request(
                    re.sub("{{ (.*?) }}", lambda part: str(eval(part[1], {}, names)), request)
                )
            case {"compute": fields}:
                return {name: eval(template.strip("{ }"), {}, names) for name, template in fields.items()}
            case {"for_each": items}:
                return [self.evaluate_body(step["do"], names | {step["as"]: item}) for item in eval(items)]
            case {"parallel": branches}:
                return {branch["id"]: self.evaluate_body(branch, names) for branch in branches}
            case {"match": subject}:
                return self.evaluate_body(step["when"].get(eval(subject, {}, names), step["otherwise"]), names)
            case {"run": flow}:
                return self.evaluate_body(self.flows[flow], names)
            case {"accumulate": initial_values}:
                return self.evaluate_loop(step, names | {"loop": _AttributeDict(names["loop"] | initial_values)})
        return self.evaluate_body(step["do"], names)

    def evaluate_loop(self, step, names):
        if "while" in step:
            while eval(step["while"], {}, names):
                names["loop"].update(self.evaluate_body(step["do"], names))
            return names["loop"]
        state = step["states"]["ping"]
        while state:
            names["loop"].update(self.evaluate_body(state["do"], names))
            transitions = state["next"] if isinstance(state["next"], list) else [{"to": state["next"]}]
            state = step["states"][
                next(transition["to"] for transition in transitions if eval(transition.get("if", "True"), {}, names))
            ]
        return names["loop"]
