"""Type inference for expressions and templates."""

from collections.abc import Iterable

from jinja2 import nodes as jinja
from msgspec.structs import replace

from engine.analysis import names, operations
from engine.analysis.findings import Findings
from engine.analysis.operations import TypeCheckError
from engine.analysis.scope import AccessPath, TypeScope
from engine.analysis.signatures import TypedCall, infer_filter_call, infer_method_call
from engine.analysis.step_index import StepIndex
from engine.analysis.types import (
    ANY,
    BOOLEAN,
    NOTHING,
    OBJECT,
    STRING,
    EnumValues,
    Type,
    join_types,
    make_array_type,
    make_literal_type,
    make_object_type,
    narrow_enums,
)
from engine.language.expressions import LOOP_FIELDS, Template
from engine.language.expressions.paths import get_literal_path

_TYPE_TESTS = frozenset(
    {"string", "number", "integer", "float", "boolean", "array", "mapping", "object", "sequence", "iterable"}
)


class TemplateAnalysis:
    """Infers the `type` of one expression or template on construction, and records what it depends on.

    Errors are added to `findings`. Reading `secrets` is one unless `allow_secrets` is set.
    """

    def __init__(
        self,
        template: Template,
        scope: TypeScope,
        step_index: StepIndex,
        findings: Findings,
        allow_secrets: bool = False,
    ) -> None:
        self._template = template
        self._scope = scope
        self._step_index = step_index
        self._findings = findings
        self._allow_secrets = allow_secrets
        self._in_for_block = False
        self._optional_node_ids: set[int] = set()  # the nodes that `default` or `is defined` guards
        self._compared_enums = {enum for enum, _ in scope.guards}
        self.refined_paths = set(scope.refined_paths)  # a test has shown more about these than their types do
        self.referenced_accumulators: set[str] = set()
        self.referenced_enums: set[EnumValues] = set()
        self.output_segments: list[tuple[jinja.Node, Type]] = []  # the literal and interpolated parts, in order
        self.has_errors = template.tree is None
        self.type = self._infer_root(template.tree)

    def _infer_root(self, tree: jinja.Node | None) -> Type:
        if isinstance(tree, jinja.Template):
            self._check_block(tree.body)
            return STRING
        result = self._infer_node(tree) if tree else ANY
        if self._compared_enums:
            result = narrow_enums(result, self._compared_enums)
        if self.referenced_enums and "boolean" in result.kinds:
            result = replace(result, tested_enums=frozenset(self.referenced_enums))
        return result

    def _check_block(self, body: Iterable[jinja.Node], variables: dict[str, Type] | None = None) -> dict[str, Type]:
        """Check `body` in a nested scope that starts with `variables`, and return that scope's variables."""
        variables = variables or {}
        outer_scope = self._scope
        self._scope = TypeScope(outer_scope)
        self._scope.bindings["variable"] = variables
        for node in body:
            self._check_statement(node)
        self._scope = outer_scope
        return variables

    def _check_statement(self, node: jinja.Node) -> None:
        match node:
            case jinja.If():
                self._check_if(node)
            case jinja.For():
                self._check_for(node)
            case jinja.Assign():
                self._scope.bindings["variable"] |= _bind_target(node.target, self._infer_node(node.node))
            case jinja.AssignBlock():
                self._check_block(node.body)
                self._scope.bindings["variable"] |= _bind_target(node.target, STRING)
            case jinja.Output():
                self.output_segments += zip(node.nodes, self._infer_nodes(node.nodes), strict=True)
            case _:
                self._infer_node(node)

    def _check_if(self, node: jinja.If) -> None:
        branch_variables = []
        for branch in (node, *node.elif_):
            self._infer_node(branch.test)
            branch_variables.append(self._check_block(branch.body))
        branch_variables.append(self._check_block(node.else_))
        for variables in branch_variables:
            for name, assigned_type in variables.items():
                previous_type = self._scope.find_type("variable", name) or NOTHING
                self._scope.bindings["variable"][name] = join_types(assigned_type, previous_type)

    def _check_for(self, node: jinja.For) -> None:
        try:
            item_type = operations.infer_iteration(self._infer_node(node.iter), _format_label(node.iter))
        except TypeCheckError as error:
            item_type = self._report_error(node.iter, error)
        was_in_for_block = self._in_for_block
        self._in_for_block = True
        self._check_block([node.test, *node.body] if node.test else node.body, _bind_target(node.target, item_type))
        self._in_for_block = was_in_for_block
        self._check_block(node.else_)

    def _infer_nodes(self, nodes: Iterable[jinja.Node]) -> list[Type]:
        return [self._infer_node(node) for node in nodes]

    def _infer_node(self, node: jinja.Node) -> Type:
        try:
            result = self._dispatch_node(node)
        except TypeCheckError as error:
            return self._report_error(node, error)
        self.referenced_enums.update(result.tested_enums)
        if result.enum:
            self.referenced_enums.add(result.enum)
        return ANY if self.refined_paths and _get_access_path(node) in self.refined_paths else result

    def _report_error(self, node: jinja.Node, error: TypeCheckError) -> Type:
        """Report `error`, and return the type with which inference continues."""
        self.has_errors = True
        if self._findings.is_suppressed:
            return NOTHING  # `ANY` would widen an accumulator, and so mask this error in the final pass
        self._findings.add_error(self._template.locate_node(node, error.token), error.code, error.message, error.hint)
        return ANY

    def _dispatch_node(self, node: jinja.Node) -> Type:
        match node:
            case jinja.Getattr(attr=name) | jinja.Getitem(arg=jinja.Const(value=str(name))):
                return self._infer_member(node, node.node, name)
            case jinja.Name():
                return self._infer_name(node.name)
            case jinja.Const():
                return make_literal_type(node.value)
            case jinja.TemplateData():
                return STRING
            case jinja.Filter():
                return self._infer_filter(node)
            case jinja.Getitem():
                return self._infer_subscript(node)
            case jinja.List() | jinja.Tuple():
                return make_array_type(join_types(*self._infer_nodes(node.items)), len(node.items))
            case jinja.Dict():
                return self._infer_object(node)
            case jinja.CondExpr():
                self._compared_enums |= self._infer_node(node.test).tested_enums
                return join_types(self._infer_node(node.expr1), self._infer_node(node.expr2) if node.expr2 else NOTHING)
            case jinja.And() | jinja.Or():
                return join_types(self._infer_node(node.left), self._infer_node(node.right))
            case jinja.BinExpr():
                left = self._infer_node(node.left)
                right = self._infer_node(node.right)
                return operations.infer_binary_operation(node.operator, left, right)
            case jinja.Neg() | jinja.Pos():
                return operations.infer_unary_operation(node.operator, self._infer_node(node.node))
            case jinja.Compare():
                return self._infer_comparison(node)
            case jinja.Test():
                return self._infer_test(node)
            case jinja.Call():
                return self._infer_call(node)
        self._infer_nodes(node.iter_child_nodes())
        return BOOLEAN if isinstance(node, jinja.Not) else STRING if isinstance(node, jinja.Concat) else ANY

    def _infer_subscript(self, node: jinja.Getitem) -> Type:
        owner = self._infer_node(node.node)
        self._infer_node(node.arg)
        item_type = operations.infer_subscript(owner, _format_label(node.node))
        if isinstance(node.arg, jinja.Slice):
            return replace(operations.infer_subsequence(owner), upper_bound=_get_max_slice_length(owner, node.arg))
        return item_type

    def _get_namespace(self, node: jinja.Node) -> str | None:
        return node.name if isinstance(node, jinja.Name) and self._is_namespace(node.name) else None

    def _is_namespace(self, name: str) -> bool:
        """Return whether `name` is `steps`, `loop` or `secrets`, and no variable shadows it."""
        return name in names.NAMESPACES and not self._scope.find_type("variable", name)

    def _infer_name(self, name: str) -> Type:
        if not self._is_namespace(name):
            return names.resolve_variable(name, self._scope)
        if name == "secrets":
            return names.resolve_secret(None, self._step_index.machine.secrets, self._allow_secrets)
        if name == "loop":
            self.referenced_accumulators.update(names.get_accumulator_names(self._scope))
        return OBJECT

    def _infer_member(self, node: jinja.Node, owner: jinja.Node, name: str) -> Type:
        match self._get_namespace(owner):
            case "steps":
                return names.resolve_step(name, self._scope, self._step_index)
            case "secrets":
                return names.resolve_secret(name, self._step_index.machine.secrets, self._allow_secrets)
            case "loop" if self._in_for_block and name in LOOP_FIELDS:
                return names.get_jinja_loop_field_type(name)
            case "loop":
                self.referenced_accumulators.add(name)
                return names.resolve_accumulator(name, self._scope)
        return self._infer_field(node, owner, name)

    def _infer_field(self, node: jinja.Node, owner: jinja.Node, name: str) -> Type:
        owner_type = self._infer_node(owner)
        if (
            name == "error"
            and isinstance(owner, jinja.Getattr | jinja.Getitem)
            and self._get_namespace(owner.node) == "steps"
        ):
            return names.get_step_error_type(owner_type)
        if field_type := owner_type.get_field(name):
            return field_type
        if _get_access_path(node) in self.refined_paths or (
            id(node) in self._optional_node_ids and not operations.excludes_field(owner_type, name)
        ):
            self._mark_refined(node)
            return ANY
        return operations.infer_field(owner_type, name, _format_label(owner))

    def _infer_optional(self, node: jinja.Node) -> Type:
        """Infer the type of an access path that is allowed to be undefined."""
        prefix = node
        while isinstance(prefix, jinja.Getattr | jinja.Getitem):
            self._optional_node_ids.add(id(prefix))
            prefix = prefix.node
        return self._infer_node(node)

    def _infer_object(self, node: jinja.Dict) -> Type:
        value_types = self._infer_nodes(pair.value for pair in node.items)
        keys = [pair.key for pair in node.items]
        self._infer_nodes(keys)
        literal_keys = [key.value for key in keys if isinstance(key, jinja.Const) and isinstance(key.value, str)]
        if len(literal_keys) < len(keys):
            return OBJECT
        return make_object_type(dict(zip(literal_keys, value_types, strict=True)))

    def _infer_filter(self, node: jinja.Filter) -> Type:
        infer_subject = self._infer_optional if node.name in ("default", "d") else self._infer_node
        subject = infer_subject(node.node) if node.node else STRING
        return infer_filter_call(self._infer_arguments(node.name, subject, node))

    def _infer_call(self, node: jinja.Call) -> Type:
        match node.node:
            case jinja.Getattr(node=owner, attr=name):
                return infer_method_call(self._infer_arguments(name, self._infer_node(owner), node))
        arguments = self._infer_arguments("", ANY, node).arguments
        return operations.infer_range(arguments) if _get_access_path(node.node) == ("range",) else ANY

    def _infer_test(self, node: jinja.Test) -> Type:
        infer_subject = self._infer_optional if node.name in ("defined", "undefined") else self._infer_node
        self._infer_arguments(node.name, infer_subject(node.node), node)
        if node.name in _TYPE_TESTS:
            self._mark_refined(node.node)
        return BOOLEAN

    def _mark_refined(self, node: jinja.Node, *fields: str) -> None:
        if path := _get_access_path(node):
            self.refined_paths.add((*path, *fields))

    def _infer_arguments(self, name: str, subject: Type, node: jinja.Filter | jinja.Test | jinja.Call) -> TypedCall:
        keywords = {str(pair.key): self._infer_node(pair.value) for pair in node.kwargs}
        return TypedCall(name, subject, self._infer_nodes(node.args), keywords)

    def _infer_comparison(self, node: jinja.Compare) -> Type:
        left_node = node.expr
        left = self._infer_node(left_node)
        for operand in node.ops:
            if operand.op in ("in", "notin"):
                right = self._infer_membership_operand(left_node, left, operand.expr)
            elif operand.op in ("eq", "ne"):
                right = self._infer_equality_operand(left_node, left, operand.expr)
            else:
                right = self._infer_node(operand.expr)
                operations.check_ordering(left, right)
            left_node = operand.expr
            left = right
        return BOOLEAN

    def _infer_equality_operand(self, left_node: jinja.Node, left: Type, right_node: jinja.Node) -> Type:
        right = self._infer_node(right_node)
        self._check_equality(left_node if isinstance(left_node, jinja.Const) else right_node, right_node, left, right)
        return right

    def _infer_membership_operand(self, left_node: jinja.Node, left: Type, right_node: jinja.Node) -> Type:
        if isinstance(right_node, jinja.List | jinja.Tuple) and left.enum is not None:
            item_types = [self._infer_equality_operand(left_node, left, item) for item in right_node.items]
            return make_array_type(join_types(*item_types))
        right = self._infer_node(right_node)
        if left.enum:
            self._compared_enums.add(left.enum)
        operations.infer_iteration(right, _format_label(right_node))
        if right.kinds == {"array"} and right.item_type.enum is not None:
            self._check_equality(left_node, right_node, left, right.item_type)
        elif isinstance(left_node, jinja.Const) and right.get_field(left_node.value) is None:
            self._mark_refined(right_node, left_node.value)
        return right

    def _check_equality(self, error_node: jinja.Node, key_node: jinja.Node, left: Type, right: Type) -> None:
        """Report at `error_node` if `left` never equals `right`. `key_node` identifies the comparison across scopes."""
        self._compared_enums.update(filter(None, (left.enum, right.enum)))
        if error := operations.find_equality_error(left, right):
            position = self._template.locate_node(error_node, error.token)
            self._findings.add_tentative_error(key_node, position, error.code, error.message, error.hint)
        else:
            self._findings.mark_satisfiable(key_node)


def _get_max_slice_length(owner: Type, node: jinja.Slice) -> int | None:
    match node:
        case jinja.Slice(stop=jinja.Const(value=int(length)), step=None) if length >= 0:
            return length
        case jinja.Slice(start=jinja.Neg(node=jinja.Const(value=int(length))), step=None) if length > 0:
            return length
    return owner.upper_bound


def _get_access_path(node: jinja.Node) -> AccessPath:
    return tuple(get_literal_path(node) or ())


def _format_label(node: jinja.Node) -> str:
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in _get_access_path(node))
    return f"`{path[1:]}`" if path else "this value"


def _bind_target(target: jinja.Node, value_type: Type) -> dict[str, Type]:
    """Return the variables that an assignment to `target` defines. Unpacked ones have unknown types."""
    if isinstance(target, jinja.Name):
        return {target.name: value_type}
    return {name.name: ANY for name in target.find_all(jinja.Name)}
