import ast
import re
import subprocess
import sys
from collections import defaultdict
from importlib import import_module

import pytest

from flowsim_gym.files import PACKAGE

TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# Its real stubs take mypy half a minute to read.
TORCH_STUB = "from typing import Any\nclass Tensor(Any): ...\ndef __getattr__(name: str) -> Any: ...\n"


def constants():
    """Yield the file, the name and the source of the value of each of the package's upper-case constants."""
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.Assign):
                for name in re.findall(r"\b[A-Z][A-Z_\d]*\b", ast.unparse(node.targets[0])):
                    yield path, name, ast.unparse(node.value)


def kernels_in(tree):
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    return [node for node in functions if {"scalar", "inlined", "brief"} & set(map(ast.unparse, node.decorator_list))]


def test_the_name_of_a_column_or_of_a_kind_stands_for_one_number_in_the_whole_package():
    typed = r"(map\()?\(?[A-Z][a-z]\w+[(,]"
    numbered = {name for _, name, value in constants() if value.startswith("range(") or re.match(typed, value)}
    homes = defaultdict(list)
    for path, name, _ in constants():
        homes[name].append(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    assert {"SPEED", "KIND", "HEADING", "PEDESTRIAN"} <= numbered
    for name in (name for name in numbered if len(homes[name]) > 1):
        values = [getattr(import_module(module), name) for module in homes[name]]
        assert len({value for value in values if isinstance(value, int)}) <= 1, (name, homes[name])


def test_mypy_refuses_a_foreign_column_wherever_a_kernel_names_a_column(tmp_path):
    pytest.importorskip("mypy")
    kinds = "|".join(
        node.targets[0].id
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("NewType(")
    )
    columns = {name for _, name, value in constants() if re.search(rf"\b({kinds})[(,]", value)}
    planted = {}
    for path, tree in TREES.items():
        if not kernels_in(tree) and path.stem not in ("__init__", "columns", "kernels", "rows", "state"):
            continue
        tree, definitions = ast.parse(path.read_text()), ["import typing"]
        for node in (node for kernel in kernels_in(tree) for node in ast.walk(kernel)):
            if isinstance(node, ast.Subscript):
                indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                if re.sub(r"^\w\.|^raster\.", "", ast.unparse(indices[-1])) in columns:
                    planted[kind := f"Foreign{len(planted)}_"] = f"{path.name}:{node.lineno} {ast.unparse(node)}"
                    definitions.append(f"{kind} = typing.NewType('{kind}', int)")
                    indices[-1] = ast.parse(f"{kind}(0)").body[0].value
                    node.slice = ast.Tuple(indices) if len(indices) > 1 else indices[0]
        copy = tmp_path / path.relative_to(PACKAGE.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text("\n".join([*definitions, ast.unparse(tree)]))
    (tmp_path / "torch.pyi").write_text(TORCH_STUB)
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "--ignore-missing-imports", "."]
    environment = {"PYTHONDONTWRITEBYTECODE": "1"}  # and no PYTHONPATH, so that mypy sees only the copy
    errors = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert len(planted) > 700
    unchecked = [place for kind, place in planted.items() if kind not in errors]
    assert not unchecked, "\n".join([f"Of {len(planted)} indices, mypy checks all but these:", *unchecked])
