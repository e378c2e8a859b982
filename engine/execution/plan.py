"""The plan of a run: everything that determines its requests, apart from the responses that it receives."""

import os
from collections.abc import Mapping

from msgspec import Struct

from engine.execution.options import (
    RunOptions,
    build_run_config,
    is_stored,
    normalize_json,
    reject_unknown_options,
    resolve_run_id,
)
from engine.execution.runner import Inputs
from engine.language.errors import EngineError, UsageError
from engine.language.nodes import Budget, ModelSpec
from engine.language.validation import ValidationError
from engine.language.values import Json
from engine.ledger.records import RunConfig
from engine.runtime.budget import DEFAULT_BUDGET, BudgetTracker, merge_budgets
from engine.runtime.effects import EffectHandler
from engine.runtime.events import EventListener
from engine.runtime.inputs import resolve_inputs
from engine.runtime.interpreter import interpret_program
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.observer import RunObserver
from engine.runtime.program import LinkedProgram, Program
from engine.runtime.redaction.redactor import Redactor, TokenizedValue
from engine.runtime.scope import MachineFrame, RunContext
from engine.runtime.tool import Arguments
lazy from engine.tools.field_classes import precheck_inputs


def read_environment(linked_program: LinkedProgram) -> dict[str, str]:
    """Return the environment variables that the program's `env:` inputs read."""
    return {name: os.environ[name] for name in linked_program.input_variables if name in os.environ}


def validate_run_inputs(
    linked_program: LinkedProgram, inputs: Inputs, redactor: Redactor
) -> tuple[Arguments, dict[str, str]]:
    """Return the validated inputs and the variables behind `env:` inputs. Raises `UsageError` for invalid inputs."""
    environment = read_environment(linked_program)
    try:
        arguments = resolve_inputs(
            linked_program.program, normalize_json({} if inputs is None else inputs), environment
        )
        if linked_program.program.machine.inputs.class_reference:
            precheck_inputs(linked_program.program, arguments)
    except EngineError as error:
        raise UsageError(redactor.redact(error.message)) from None
    return arguments, environment


def restore_model_resolver(config: RunConfig) -> ModelResolver:
    """Return the resolver for the models that `config` selects."""
    return ModelResolver(ModelSpec(config.default_model), config.model, config.models)


def resolve_budget(program: Program, config: RunConfig) -> Budget:
    """Return the run's limits: the defaults, overridden by the machine's, overridden by the caller's."""
    return merge_budgets(DEFAULT_BUDGET, program.machine.budget, config.budget)


class RunPlan(Struct, frozen=True):
    """A program with its validated inputs and configuration."""

    run_id: str
    linked_program: LinkedProgram
    config: RunConfig
    inputs: Arguments
    environment: Mapping[str, str]  # the variables behind `env:` inputs
    redactor: Redactor

    @classmethod
    def create(cls, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions) -> RunPlan:
        """Plan a new run. Raises `UsageError` for invalid inputs or options, or a missing secret."""
        reject_unknown_options(options)
        redactor = Redactor.from_environment(linked_program.secret_names, os.environ, linked_program.api_key_variables)
        arguments, environment = validate_run_inputs(linked_program, inputs, redactor)
        if is_stored(options):
            redactor.validate_tokenizable(arguments)
        run_id = resolve_run_id(options)
        config = build_run_config(linked_program.program, options)
        return cls(run_id, linked_program, config, arguments, environment, redactor)

    @classmethod
    def restore(
        cls,
        run_id: str,
        linked_program: LinkedProgram,
        config: RunConfig,
        tokenized_inputs: TokenizedValue,
        redactor: Redactor,
    ) -> RunPlan:
        """Plan a run from its recorded inputs. Raises `UsageError` if they do not match `linked_program`."""
        recorded = redactor.detokenize(tokenized_inputs)
        try:
            inputs = linked_program.program.inputs.validate(recorded["inputs"])
        except ValidationError as error:
            raise UsageError(redactor.redact(f"the run's inputs do not match the edited machine: {error}")) from None
        return cls(run_id, linked_program, config, inputs, recorded["environment"], redactor)

    @property
    def machine_name(self) -> str:
        return self.linked_program.program.machine.name

    @property
    def model_resolver(self) -> ModelResolver:
        return restore_model_resolver(self.config)

    def create_budget_tracker(self, shared_tracker: BudgetTracker | None = None) -> BudgetTracker:
        """Return a tracker for this run's budget, which also charges `shared_tracker`."""
        return BudgetTracker(resolve_budget(self.linked_program.program, self.config), shared_tracker=shared_tracker)

    async def interpret_with(
        self,
        handler: EffectHandler,
        budget_tracker: BudgetTracker,
        emit: EventListener | None = None,
        observer: RunObserver | None = None,
    ) -> Json:
        """Interpret the program with `handler`, and return its output. The output and any error are redacted."""
        context = RunContext(
            handler,
            self.redactor,
            self.environment,
            emit,
            observer=observer,
            run_id=self.run_id,
            session=self.config.session,
        )
        frame = MachineFrame.create_root(context, self.linked_program.program, self.model_resolver, self.config.allow)
        try:
            return self.redactor.redact(await interpret_program(frame, self.inputs, budget_tracker))
        except EngineError as error:
            self.redactor.redact_error(error)
            error.run_id = self.run_id
            raise
