"""Generate docs/reference.md from the docstrings, omitting the text that all ops share."""

import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

import fastact as fa
from fastact._frontend.definition import Role
from fastact._frontend.docstrings import build_docstring
from fastact.costs.render import escape_markdown

PATH = Path(__file__).parents[2] / "docs" / "reference.md"

_HEADER = """\
# Reference

<!-- Generated from the docstrings by `python -m kernels.tools.write_docs`. Do not edit. -->

`help(fa.gelu)` shows the same text. [api.md](api.md) explains the derivative modes, `out=` and the
accepted inputs, and [accuracy.md](accuracy.md) the error bounds and their tolerance exceptions.
σ is the logistic function; Φ and φ are the standard normal CDF and density. Ranges are for positive
parameters. Examples assume `import numpy as np, fastact as fa`, and print three digits.
"""


def _format_entry(signature: str, text: str, examples: str) -> list[str]:
    return [f"`{signature}`", text.strip(), *[f"```pycon\n{examples}\n```"] * bool(examples)]


def _format_op(name: str) -> list[str]:
    schema = getattr(fa, name).schema
    docstring = build_docstring(schema)
    formulas = [docstring.formulas[label] for label in ("Value", "Derivative", "Range")]
    modes = (f"`.{mode.attribute}`" for mode in schema.definition.modes)
    items = [
        "**Value** {}. **Derivative** {}. **Range** {}.".format(*map(escape_markdown, formulas)),
        *(
            f"`{argument}`: {text}."
            for argument, text in docstring.arguments.items()
            if schema.roles[argument] not in (Role.DATA, Role.OUT)
        ),
        f"**Modes:** {', '.join(modes)}.",
        *(f"**{label}:** {escape_markdown(text)}" for label, text in docstring.notes.items()),
    ]
    bullets = "\n".join(f"- {item}" for item in items)
    text = f"{docstring.description}\n\n{bullets}"
    return _format_entry(docstring.signature, text, docstring.examples)


def _format_object(name: str, obj: object) -> list[str]:
    """Format a function or class that has an ordinary docstring."""
    parameters = inspect.signature(obj).parameters.values()
    signature = f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"
    text, prompt, rest = inspect.getdoc(obj).removeprefix(signature).partition(">>> ")
    return _format_entry(signature, text, prompt + rest)


def generate_text() -> str:
    families = defaultdict(dict)
    for name in sorted(fa.names()):
        family = "Elementwise" if hasattr(getattr(fa, name), "grad") else "Gated, row and loss"
        families[f"{family} functions"][name] = _format_op(name)
    for name in sorted(set(fa.__all__) - {*fa.names(), "special"}):
        families["Everything else"][name] = _format_object(name, getattr(fa, name))
    for name in fa.special.__all__:
        paragraphs = _format_object(name, getattr(fa.special, name))
        families["fastact.special"][f"special.{name}"] = paragraphs
    index, entries = [], []
    for family, members in families.items():
        links = ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in members)
        index.append(textwrap.fill(f"- **{family}:** {links}", 100, subsequent_indent="  "))
        entries.append(f"## {family}")
        for name, paragraphs in members.items():
            entries += [f"### {name}", *paragraphs]
    return "\n\n".join([_HEADER.strip(), "\n".join(index), *entries]) + "\n"
