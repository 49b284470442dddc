"""Finding the environment's class and its tools in a user's file."""

import inspect
import io
import pickle
import sys
import typing
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

from padless.worker.files import parameters
from padless.worker.protocol import Contract, Tool

NOT_TOOLS = ("reset", "get_reward")


class Refused(Exception):
    """The file does not keep the contract. The message follows its name."""


class Definition:
    def __init__(self, module: ModuleType, with_tools: bool) -> None:
        listed = _listed_tools(module) if with_tools else []
        self.functions = {function.__name__: function for function in listed}
        self.factory = _factory(module)
        tools = [_tool(function.__name__, function, inspect.signature(function)) for function in listed]
        if self.factory is None:
            if not listed:
                raise Refused(
                    "must define a class with a `reset` method, or import one as `Environment`"
                    + ", or have a list `tools = [functions]`" * with_tools
                )
            self.contract = Contract(None, [], False, tools)
        else:
            self.contract = _contract(self.factory, tools, with_tools)
        names = [tool.name for tool in self.contract.tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise Refused(f"has two tools named `{twice[0]}`. Rename one")


def _listed_tools(module: ModuleType) -> list[Any]:
    tools = vars(module).get("tools", [])
    if isinstance(tools, ModuleType):
        return []
    if not isinstance(tools, list | tuple) or not all(callable(t) and hasattr(t, "__name__") for t in tools):
        raise Refused("must make `tools` a list of functions")
    return list(tools)


def _factory(module: ModuleType) -> Any:
    classes = dict.fromkeys(each for each in list(vars(module).values()) if inspect.isclass(each))
    own = [each for each in classes if each.__module__ == module.__name__ and hasattr(each, "reset")]
    named = vars(module).get("Environment")
    # A library's class of that name may be there to be subclassed, or be another thing altogether.
    is_imported = inspect.isclass(named) and named.__module__ != module.__name__
    if is_imported and (not hasattr(named, "reset") or any(named in each.__mro__ for each in own)):
        named = None
    if named is None and len(own) > 1:
        names = ", ".join(each.__name__ for each in own)
        raise Refused(f"has several classes with `reset`: {names}. Add the line `Environment = <the one>`")
    return next(iter(own), None) if named is None else named


def _contract(factory: Any, tools: list[Tool], with_tools: bool) -> Contract:
    if not callable(factory) or not _accepts(inspect.signature(factory), 0):
        raise Refused("must let its environment be made without arguments. `reset` gets the row's columns")
    kind: Any = factory if inspect.isclass(factory) else type(factory())
    wanted = {"reset": "**row"} | ({} if with_tools else {"step": "reply"})
    for name, argument in wanted.items():
        if not callable(getattr(kind, name, None)):
            fix = ", or be run with env=tools" * (name == "step")
            raise Refused(f"must give {kind.__name__} a method {name}(self, {argument}){fix}")
    if not with_tools and not _accepts(_bound(kind, "step"), 1):
        raise Refused(f"must have {kind.__name__}.step take one argument, the reply")
    has_get_reward = callable(getattr(kind, "get_reward", None))
    if has_get_reward and not _accepts(_bound(kind, "get_reward"), 0):
        raise Refused(f"must have {kind.__name__}.get_reward take no argument")
    methods = [
        _tool(name, function, _bound(kind, name))
        for name, function in inspect.getmembers(kind, inspect.isfunction)
        if with_tools and name not in NOT_TOOLS and not name.startswith("_")
    ]
    return Contract(kind.__name__, parameters(_bound(kind, "reset")), has_get_reward, tools + methods)


def _bound(kind: type, name: str) -> inspect.Signature:
    """A method's signature on an instance, without making one."""
    method = inspect.getattr_static(kind, name)
    return inspect.signature(method.__get__(object(), kind) if hasattr(method, "__get__") else method)


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _tool(name: str, function: Callable[..., Any], signature: inspect.Signature) -> Tool:
    hints = typing.get_type_hints(function)
    pickled = io.BytesIO()
    _HintPickler(pickled).dump({key: hints[key] for key in hints if key in (*signature.parameters, "return")})
    return Tool(name, inspect.getdoc(function), parameters(signature), pickled.getvalue())


class _HintPickler(pickle.Pickler):
    """For the trainer, which lacks the file's types. Making schemas here would import torch."""

    def reducer_override(self, value: Any) -> Any:
        package = str(getattr(value, "__module__", "builtins")).partition(".")[0]
        if package in sys.stdlib_module_names or isinstance(value, Enum):
            return NotImplemented
        if inspect.isclass(value) and issubclass(value, Enum):
            return Enum, (value.__name__, {member.name: member.value for member in value})
        return type, (getattr(value, "__name__", type(value).__name__), (), {})
