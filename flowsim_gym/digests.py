"""Names code by what it does, so that a cached result is kept exactly as long as the code that made it."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

WITHOUT_EFFECT = {"annotation", "returns", "type_params", "type_comment", "kind", "ctx"}  # fields of syntax trees

_sources: dict[str, bytes] = {}


def watch(function: Any) -> None:
    """Have digests follow calls into the module of `function`, as they do into all of this package.

    Its source is read now, so that editing it later cannot give a new name to the old code that is still running.
    """
    if function.__module__ not in _sources:
        _sources[function.__module__] = Path(inspect.getfile(function)).read_bytes()


def code_digest(*roots: Any, without: Collection[Any] = ()) -> str:
    """Return a name for `roots` and all that they depend on. It is the same on every version of Python."""
    return hashlib.sha256("\n".join(dependencies(roots, [watch, *without])).encode()).hexdigest()[:12]


def dependencies(value: Any, seen: list[Any]) -> Iterator[str]:
    """Describe a value and, if it is a function or a class, the code and the constants that it names in turn."""
    if isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype} {value.tolist()}"
    elif isinstance(value, int | float | str | bytes | range | slice | None):
        yield repr(value)
    elif isinstance(value, tuple | list | dict | set | frozenset):
        yield f"{len(value)} of {getattr(value, '_fields', '')}"
        yield from dependencies(type(value), seen)
        items = sorted(value) if isinstance(value, set | frozenset) else value
        for item in value.items() if isinstance(value, dict) else items:
            yield from dependencies(item, seen)
    elif not hasattr(value, "__qualname__"):
        yield value.__name__ if isinstance(value, ModuleType) else type(value).__name__
        if _is_watched(type(value)):
            yield from dependencies((type(value), vars(value)), seen)
    elif not _is_watched(value):
        yield value.__name__
    else:
        yield f"{value.__module__}.{value.__qualname__}"
        if value not in seen:
            seen.append(value)
            yield from _code_of(inspect.unwrap(value), seen)


def _is_watched(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module in _sources or module.startswith(f"{__package__}.")


def _code_of(definition: Any, seen: list[Any]) -> Iterator[str]:
    watch(definition)
    text, names = _parsed(_sources[definition.__module__], definition.__qualname__.partition(".")[0])
    yield text
    yield from dependencies([cell.cell_contents for cell in getattr(definition, "__closure__", None) or ()], seen)
    for name in names:
        value: Any = sys.modules[definition.__module__]
        for part in name.split("."):
            if isinstance(value, ModuleType):
                value = vars(value).get(part)  # None for a local variable
        yield from dependencies(value, seen)


@cache
def _parsed(source: bytes, name: str) -> tuple[str, list[str]]:
    """Return the syntax of a top-level definition, or else of its whole module, and the dotted names in it."""
    tree, names = _parse(source), set[str]()
    node = next((node for node in reversed(tree.body) if getattr(node, "name", None) == name), tree)
    return _syntax(node, names), sorted(names)


_parse = cache(ast.parse)


def _syntax(node: Any, names: set[str]) -> str:
    """Write out a tree without docstrings, annotations and empty fields, and add the names that it reads to `names`."""
    if isinstance(node, list):
        return " ".join(filter(None, (_syntax(item, names) for item in node)))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty strings among the parts
        return f"f({_syntax([part for part in node.values if getattr(part, 'value', None) != ''], names)})"
    if name := _dotted_name(node):
        names.add(name)
        return name
    fields = [(key, value) for key, value in ast.iter_fields(node) if key not in WITHOUT_EFFECT]
    parts = [f"{key}({_syntax(value, names)})" for key, value in fields if value not in (None, [])]
    return f"{type(node).__name__}({' '.join(parts)})"


def _dotted_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted_name(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
