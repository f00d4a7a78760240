"""Generate a function's docstring from its `OpDefinition` and the docstring of its body.

This module is imported on the first access to a `__doc__`, so it adds nothing to `import fastact`.
"""

import inspect
import textwrap
from typing import Any, NamedTuple

from .constraints import get_declared_constraints
from .definition import DerivativeMode, OpDefinition, Role
from .error_bounds import NEAR_UNDERFLOW, ULP_BOUND_16_BIT, ULP_BOUNDS
from .schema import OpSchema

_LINE_WIDTH = 88
_ROLE_DESCRIPTIONS = {
    Role.DATA: "an array, tensor, container, list or number",
    Role.PARAMETER: "a number",
    Role.WEIGHT: "a number, or an array that broadcasts",
    Role.ROW_PARAMETER: "a number, or an array that has length 1 along the axis",
    Role.MASK: "broadcasts to x; a boolean mask excludes where False, and a float mask is added",
    Role.LABEL: "an integer class index for each row, or float probabilities of the logits' shape",
    Role.CLASS_WEIGHT: "None, or a 1-d array with one entry per class; it has no gradient",
    Role.OPTION: "a static option; the body is traced once for each value",
    Role.CAUSAL: "True masks later keys on the last two axes, aligned to the last key",
    Role.AXIS: "the axis to operate along; dim is an alias",
    Role.CHUNK_COUNT: "the number of adjacent elements in each group",
    Role.OUT: "the output array, which may be an input; a tuple for several outputs",
}
_SYMBOLS = {
    "σ": "σ is the logistic function",
    "Φ": "Φ is the standard normal CDF, and φ its density",
}
_FUSED_ERROR = (
    "a fused function has no overall bound, because its operations may cancel. "
    "`fastact accuracy FILE.py:NAME` measures the error of an elementwise one."
)


class Docstring(NamedTuple):
    """The sections of a docstring. docs/reference.md is generated from them too."""

    signature: str
    description: str
    formulas: dict[str, str]
    arguments: dict[str, str]
    modes: dict[str, str]
    notes: dict[str, str]
    examples: str

    def __str__(self) -> str:
        """Format as plain text that is also valid Markdown, which editors render."""
        sections = [
            self.signature,
            self.description,
            _format_list("", self.formulas),
            _format_list("Arguments", {f"`{key}`": text for key, text in self.arguments.items()}),
            _format_list("Derivatives", {f"`{key}`": text for key, text in self.modes.items()}),
            *(wrap_text(f"{label}: {text}") for label, text in self.notes.items()),
            self.examples,
        ]
        return "\n\n".join(filter(None, sections))


def wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _format_list(title: str, items: dict[str, str]) -> str:
    lines = [wrap_text(f"- {label}: {text}", "  ") for label, text in items.items()]
    return "\n".join([f"{title}:\n", *lines] if title and lines else lines)


def build_docstring(schema: OpSchema) -> Docstring:
    definition = schema.definition
    description = inspect.cleandoc(definition.doc or definition.body.__doc__ or "")
    if definition.is_builtin:
        description, prompt, rest = description.partition(">>> ")
        examples, notes, grad_caveat = prompt + rest, {"Error": describe_error(definition)}, ""
    else:  # A user's docstring stays intact, and the body may not have been traced yet.
        examples, notes = "", {"Error": _FUSED_ERROR}
        grad_caveat = ", if the body has one output and no reduction"

    def describe_mode(mode_schema: OpSchema) -> str:
        return describe_result(mode_schema) + ("" if mode_schema.has_grad_output else grad_caveat)

    modes, is_value = {}, schema.mode is DerivativeMode.VALUE
    for mode in definition.modes if is_value else definition.get_child_modes(schema.mode).values():
        mode_schema = OpSchema(definition, mode)
        modes[f"{mode_schema.name}{mode_schema.signature}"] = describe_mode(mode_schema)
    if is_value:
        if definition.paper:
            notes["Paper"] = definition.paper
    else:
        description, examples = wrap_text(f"For {definition.name}: {describe_mode(schema)}."), ""
    signature, formulas = f"{schema.name}{schema.signature}", _list_formulas(definition)
    arguments = {name: _describe_argument(schema, name) for name in schema.roles}
    return Docstring(signature, description.strip(), formulas, arguments, modes, notes, examples)


def _list_formulas(definition: OpDefinition) -> dict[str, str]:
    formulas = dict(zip(["Value", "Derivative", "Range"], definition.summary or (), strict=False))
    text = "".join(formulas.values())
    if legend := [meaning for symbol, meaning in _SYMBOLS.items() if symbol in text]:
        formulas["Symbols"] = "; ".join(legend)
    return formulas


def describe_result(schema: OpSchema) -> str:
    """Describe what the schema's derivative mode returns."""
    definition, mode = schema.definition, schema.mode
    if mode is not DerivativeMode.BACKWARD:
        return mode.description
    *others, last = [*definition.get_names_with_role(Role.DATA), *definition.default_wrt]
    if others:
        return f"the gradients of {', '.join(others)} and {last} as a tuple, {mode.description}"
    return f"the gradient of {last}, {mode.description}"


def _describe_argument(schema: OpSchema, name: str) -> str:
    definition, role = schema.definition, schema.roles[name]
    if name == schema.grad_output_name:
        return "the gradient with respect to the output"
    if name == "wrt":
        return (
            f"which gradients to return, among {', '.join(schema.differentiable_names)}. Each is "
            "summed to its argument's shape. One name returns an array, and several a tuple"
        )
    if name not in definition.roles:
        return "the output of the forward call"
    # `Annotated[type, role, text]` overrides the role's description.
    parameter = inspect.signature(definition.body).parameters.get(name)
    metadata: tuple[Any, ...] = getattr(parameter and parameter.annotation, "__metadata__", ())
    text = metadata[1] if metadata[1:] and metadata[0] is role else _ROLE_DESCRIPTIONS[role]
    if name in definition.optional_names and not definition.is_builtin:
        text = "a float or an array that broadcasts; any other value is a static option"
    messages = [c.message for c in get_declared_constraints(schema) if c.parameter == name]
    return f"{text}; it {' and '.join(messages)}" if messages else text


def describe_error(definition: OpDefinition) -> str:
    """Describe the error bound of a built-in function."""
    text = definition.error_description
    if definition.error_bounds:
        value, derivative = (ULP_BOUNDS[key] for key in definition.error_bounds)
        has_second = DerivativeMode.SECOND_DERIVATIVE in definition.modes
        second = f" ({ULP_BOUNDS['grad.grad']} for f″)" if has_second else ""
        text = (
            f"at most {value} ULP for the value and {derivative} for derivatives{second} in "
            f"float32 and float64, and {ULP_BOUND_16_BIT} in float16 and bfloat16. {text}"
        )
    exceptions = (NEAR_UNDERFLOW, *definition.tolerance_exceptions)
    citations = ", ".join(f"{number} ({topic})" for number, topic in exceptions)
    text = text.strip() or "no bound is stated."
    return f"{text} Tolerance exceptions in docs/accuracy.md: {citations}."
