"""The public interface as lines of text, the same on every version of Python.

After adding a public name or argument, run `python -m tests.compatibility.signatures` in the main
environment and commit signatures.txt. A line that goes or changes there breaks users' programs.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import sys
import textwrap
from pathlib import Path

import batchkit as bk

PINNED = Path(__file__).with_name("signatures.txt")
HEADER = "# To make this again: python -m tests.compatibility.signatures"
PACKAGE = Path(bk.__file__).parent


@functools.cache
def public_modules():
    """Every module that can be imported without writing an underscore first."""
    files = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    paths = (file.parent.parts if file.name == "__init__" else file.parts for file in files)
    return sorted(".".join(path) for path in paths if not any(p.startswith("_") for p in path))


def pinned():
    """The lines of each module in signatures.txt."""
    _, *sections = PINNED.read_text().split("\n\n")
    return {title.strip("[]"): lines for title, *lines in map(str.splitlines, sections)}


def describe(module_name):
    module = importlib.import_module(module_name)
    lines = []
    for name in sorted(module.__all__):
        if f"{module_name}.{name}" in public_modules():  # Importing it may need a framework.
            lines.append(f"module {name}")
        elif not inspect.isclass(value := getattr(module, name)):
            lines.append(f"{name}{_parameters(value)}")
        elif module is bk or getattr(bk, name, None) is not value:
            lines += _class(name, value)
        else:
            lines.append(f"{name} is batchkit.{value.__name__}")
    if module is bk:  # Users hold these, though they cannot import them.
        loader = bk.Loader([0])
        lines += _members("Loader.sampler", type(loader.sampler))
        lines += _members("Loader.stats()", type(loader.stats()))
    return lines


def _parameters(function, *, bound=False):
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "batchkit"


def public_classes(module_name):
    module = importlib.import_module(module_name)
    names = [name for name in module.__all__ if f"{module_name}.{name}" not in public_modules()]
    return [value for name in names if inspect.isclass(value := getattr(module, name))]


def _is_public(cls):
    if _is_ours(cls):
        # Importing a module that is not loaded yet may need a framework.
        loaded = filter(None, map(sys.modules.get, public_modules()))
        return any(
            cls.__name__ in module.__all__ and getattr(module, cls.__name__) is cls
            for module in loaded
        )
    return not any(part.startswith("_") for part in f"{cls.__module__}.{cls.__name__}".split("."))


def _class(name, cls):
    # A private base may come and go; what users can catch or test for may not.
    bases = [
        base.__name__
        for base in cls.__mro__[1:]
        if base.__module__ not in ("abc", "typing") and base not in (object, BaseException)
        if _is_public(base)
    ]
    lines = [f"class {name}({', '.join(bases)})" if bases else f"class {name}"]
    if hasattr(cls, "_fields") and issubclass(cls, tuple):
        lines.append(f"{name}{_parameters(cls.__new__, bound=True)}")
    else:
        makers = (
            vars(b).get(m) for b in cls.__mro__ if _is_ours(b) for m in ("__init__", "__new__")
        )
        if maker := next(filter(None, makers), None):
            lines.append(f"{name}{_parameters(_function(maker), bound=True)}")
    return lines + _members(name, cls)


def _members(owner, cls):
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        for name in _attributes(base):
            found.setdefault(name, "")
        for name, value in vars(base).items():
            function = _function(value)
            if isinstance(value, (property, functools.cached_property)):
                found[name] = " (settable)" if getattr(value, "fset", None) else ""
            elif _is_written_here(function):
                found[name] = _parameters(function, bound=not isinstance(value, staticmethod))
                if isinstance(value, (classmethod, staticmethod)):
                    found[name] += " (on the class)"
            elif not name.startswith("_") and not dataclasses.is_dataclass(base):
                found[name] = f" = {value!r}" if isinstance(value, (str, int, type(None))) else ""
    return [f"{owner}.{name}{found[name]}" for name in sorted(found) if _is_promised(name)]


def _is_promised(name):
    """Public names, and the special methods that give a class an operator or a protocol."""
    plumbing = "init new post_init init_subclass repr reduce getstate setstate del annotate_func"
    if name.startswith("__") and name.endswith("__"):
        return name.strip("_") not in plumbing.split()
    return not name.startswith("_")


def _function(value):
    """The plain function behind a method or property."""
    for link in ("__func__", "fget", "func"):
        value = getattr(value, link, value)
    return inspect.unwrap(value) if inspect.isfunction(value) else value


def _is_written_here(function):
    """False for what dataclasses and namedtuples add, which depends on the version of Python."""
    return inspect.isfunction(function) and PACKAGE in Path(function.__code__.co_filename).parents


def _attributes(cls):
    """A class's fields, and whatever its methods set on `self`."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls))
    yield from (name for name in inspect.get_annotations(cls) if name not in vars(cls))
    for function in filter(_is_written_here, map(_function, vars(cls).values())):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    yield name


if __name__ == "__main__":
    sections = ["\n".join([f"[{name}]", *describe(name)]) for name in public_modules()]
    PINNED.write_text("\n\n".join([HEADER, *sections]) + "\n")
