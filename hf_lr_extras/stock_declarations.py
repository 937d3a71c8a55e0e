"""The flags and optimizer names that the installed transformers declares, without importing it.

Importing ``transformers.training_args`` imports torch, which takes seconds. Until a program has done so, the
declarations are taken from the module's syntax tree. If the tree has an unexpected shape, the module is imported.
"""

import ast
import builtins
import dataclasses
import sys
import typing
from collections import defaultdict
from contextlib import suppress
from enum import Enum, EnumType
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_MODULE = "transformers.training_args"


def training_arguments() -> Any:
    """``transformers.TrainingArguments``, or a dataclass with the same fields and no methods."""
    return _declarations().TrainingArguments


def optimizer_names() -> list[str]:
    return [member.value for member in _declarations().OptimizerNames]


def choices(flag: str) -> list[str]:
    """The values that a stock flag allows, by its enum or its metadata. Empty if the flag has no such list."""
    field = training_arguments().__dataclass_fields__.get(flag)
    if field is None:
        return []
    annotation = training_arguments().__annotations__[flag]  # HfArgumentParser rewrites field.type.
    enums: list[Any] = [kind for kind in typing.get_args(annotation) if isinstance(kind, EnumType)]
    return [member.value for enum in enums for member in enum] or list(field.metadata.get("choices", ()))


def _declarations() -> Any:
    if _MODULE not in sys.modules and (spec := find_spec("transformers")) and spec.origin:
        with suppress(OSError, LookupError, TypeError, ValueError, AttributeError):
            return read_from_source(Path(spec.origin).parent)
    return import_module(_MODULE)


@cache
def read_from_source(package: Path) -> SimpleNamespace:
    """Stand-ins for ``TrainingArguments`` and ``OptimizerNames``, from the folder of transformers."""
    trees = (ast.parse((package / file).read_bytes()) for file in ("trainer_utils.py", "training_args.py"))
    classes = {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}
    enums = {name: _enum(node) for name, node in classes.items() if "ExplicitEnum" in map(ast.unparse, node.bases)}
    return SimpleNamespace(
        TrainingArguments=_dataclass(classes["TrainingArguments"], enums), OptimizerNames=enums["OptimizerNames"]
    )


def _enum(node: ast.ClassDef) -> Any:
    members = (each for each in node.body if isinstance(each, ast.Assign))
    return Enum(node.name, {ast.unparse(each.targets[0]): ast.literal_eval(each.value) for each in members})


def _dataclass(node: ast.ClassDef, enums: dict[str, Any]) -> type:
    outside_methods = (inner for each in node.body if not isinstance(each, ast.FunctionDef) for inner in ast.walk(each))
    if node.bases or any(isinstance(each, ast.AnnAssign) and each not in node.body for each in outside_methods):
        raise ValueError(f"{node.name} inherits fields, or declares some under a condition")
    # In an annotation, a class that only an import could supply counts as Any.
    names = defaultdict(lambda: Any, vars(builtins) | vars(typing) | enums)
    fields = [
        (ast.unparse(each.target), eval(ast.unparse(each.annotation), {}, names), _field(each.value))
        for each in node.body
        if isinstance(each, ast.AnnAssign)
    ]
    return dataclasses.make_dataclass(node.name, fields, init=False, repr=False, eq=False)


def _field(call: Any) -> Any:
    """The field that a call of ``field`` declares, without the default or metadata that the module would compute."""
    keywords = {each.arg: each.value for each in call.keywords}
    metadata = keywords.get("metadata", ast.Dict([], []))
    entries = dict(zip(map(ast.literal_eval, metadata.keys), metadata.values, strict=True))
    return dataclasses.field(default=_literals(keywords).get("default"), metadata=_literals(entries))


def _literals(expressions: dict[str, ast.expr]) -> dict[str, Any]:
    """The values of the expressions that are literals."""
    values = {}
    for name, expression in expressions.items():
        with suppress(ValueError):
            values[name] = ast.literal_eval(expression)
    return values
