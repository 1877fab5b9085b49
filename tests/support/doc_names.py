"""Resolves the names in code that cannot be run, because it needs a data set or takes too long."""

import ast
import builtins
import inspect
import pkgutil
from contextlib import suppress
from dataclasses import fields
from importlib.util import find_spec

from flowsim_gym.env.settings import Settings

OPTIONAL_PACKAGES = {"navsim"}
# A page may use these without importing them. `Mine` is the reader's own planner.
ASSUMED = {"flowsim_gym": "flowsim_gym", "gym": "gymnasium", "Mine": None}
ENV_KEYWORDS = ["config", *(field.name for field in fields(Settings))]
# What a function hands its `**keywords` on to, by the function's name.
HANDED_ON = {
    **dict.fromkeys(["make", "make_vec", "make_vec_env", "parallel_env", "parallel_vector_env"], ENV_KEYWORDS),
    "make_ppo": list(inspect.signature(pkgutil.resolve_name("stable_baselines3.PPO")).parameters),
}


def unresolved(code, context=""):
    """Return the faults in `code`'s imports, names, attributes and calls. `context` is the rest of its page."""
    names = _bound_names(ast.parse(f"{context}\n{code}"))
    faults = []
    for node in ast.walk(ast.parse(code)):
        try:
            for _, path in _imports(node):
                _load(path)
            if isinstance(node, ast.Name | ast.Attribute):
                _resolve(node, names)
            if isinstance(node, ast.Call) and (function := _resolve(node.func, names)):
                _check_call(node, function)
        except (ImportError, AttributeError, NameError, TypeError) as error:
            faults.append(f"{ast.unparse(node)}: {error}")
    return faults


def _imports(node):
    """Yield each name that a statement imports, with the dotted path of what it imports."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, ".".join(filter(None, [getattr(node, "module", None), alias.name]))


def _bound_names(tree):
    """Return the dotted path of each name that the code binds, or None for a name that is not imported."""
    names = dict.fromkeys(vars(builtins)) | ASSUMED
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                names.setdefault(name, None)
        for name, path in _imports(node):
            package = name.split(".")[0]  # `import a.b` binds `a`
            names[package] = path if package == name else package
    return names


def _load(path):
    package = path.split(".")[0]
    return None if package in OPTIONAL_PACKAGES and not find_spec(package) else pkgutil.resolve_name(path)


def _resolve(node, names):
    """Return what an expression names, or None if only running the code could tell."""
    match node:
        case ast.Name(name) if name not in names:
            raise NameError("it is neither imported nor defined")
        case ast.Name(name) if names[name]:
            return _load(names[name])
        case ast.Attribute(value, attribute) if (owner := _resolve(value, names)) is not None:
            return getattr(owner, attribute)
    return None


def _check_call(call, function):
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    with suppress(ValueError):  # a function in C may have no signature
        signature = inspect.signature(function)
        signature.bind_partial(*call.args, **keywords)
        if unknown := keywords.keys() - {*signature.parameters, *HANDED_ON.get(function.__name__, keywords)}:
            raise TypeError(f"it takes no keyword {min(unknown)}")
