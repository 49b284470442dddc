"""Finding the environment's class and its tools in a user's file."""

import inspect
import io
import pickle
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any

from padless.worker.protocol import EnvInterface, ToolSpec
from padless.worker.serialization import describe_parameters

NOT_TOOLS = ("reset", "get_reward")


class InvalidEnvironment(Exception):
    """The file does not keep the contract. The message follows its name."""


class EnvDefinition:
    """`wait` runs an awaitable to its end."""

    def __init__(self, module: ModuleType, with_tools: bool, wait: Callable[[Any], Any]) -> None:
        listed = _listed_tools(module) if with_tools else []
        self.functions = {function.__name__: function for function in listed}
        self.factory = _factory(module)
        tools = [_tool(function.__name__, function, inspect.signature(function)) for function in listed]
        methods: dict[str, Any] = {}
        if self.factory is None:
            if not listed:
                raise InvalidEnvironment(
                    "must define a class with a `reset` method, or import one as `Environment`"
                    + ", or have a list `tools = [functions]`" * with_tools
                )
            self.contract, self.has_close = EnvInterface(None, [], False, tools), False
        else:
            kind = _class_of(self.factory, wait)
            self.contract, self.has_close = _contract(kind, tools, with_tools), _has_close(kind)
            methods = dict(inspect.getmembers(kind, callable))
        names = [tool.name for tool in self.contract.tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidEnvironment(f"has two tools named `{twice[0]}`. Rename one")
        functions = methods | self.functions
        self.async_names = {name for name, each in functions.items() if inspect.iscoroutinefunction(each)}
        # Only then can an instance use something that is bound to a thread, such as a sqlite connection.
        self.needs_thread = self.factory is not None and not all(
            name in self.async_names or inspect.iscoroutinefunction(inspect.unwrap(functions[name]))
            for name in ("reset", *(names if with_tools else ["step"]))
        )


def _listed_tools(module: ModuleType) -> list[Any]:
    tools = vars(module).get("tools", [])
    if isinstance(tools, ModuleType):
        return []
    if not isinstance(tools, list | tuple) or not all(callable(t) and hasattr(t, "__name__") for t in tools):
        raise InvalidEnvironment("must make `tools` a list of functions")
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
        raise InvalidEnvironment(
            f"has several classes with `reset`: {names}. Add the line `Environment = <the one>`"
        )
    return next(iter(own), None) if named is None else named


def _class_of(factory: Any, wait: Callable[[Any], Any]) -> Any:
    if not callable(factory) or not _accepts(inspect.signature(factory), 0):
        raise InvalidEnvironment(
            "must let its environment be made without arguments. `reset` gets the row's columns"
        )
    if inspect.isclass(factory):
        return factory
    instance = factory()
    with suppress(AttributeError):  # of something that only `reset` makes
        if _has_close(type(instance)) and inspect.isawaitable(closing := instance.close()):
            wait(closing)
    return type(instance)


def _has_close(kind: type) -> bool:
    """A `close` that needs an argument, as in `close(self, door)`, is a tool."""
    return callable(getattr(kind, "close", None)) and _accepts(_bound(kind, "close"), 0)


def _contract(kind: Any, tools: list[ToolSpec], with_tools: bool) -> EnvInterface:
    wanted = {"reset": "**row"} | ({} if with_tools else {"step": "reply"})
    for name, argument in wanted.items():
        if not callable(getattr(kind, name, None)):
            fix = ", or be run with env=tools" * (name == "step")
            raise InvalidEnvironment(f"must give {kind.__name__} a method {name}(self, {argument}){fix}")
    if not with_tools and not _accepts(_bound(kind, "step"), 1):
        raise InvalidEnvironment(f"must have {kind.__name__}.step take one argument, the reply")
    has_get_reward = callable(getattr(kind, "get_reward", None))
    if has_get_reward and not _accepts(_bound(kind, "get_reward"), 0):
        raise InvalidEnvironment(f"must have {kind.__name__}.get_reward take no argument")
    not_tools = (*NOT_TOOLS, *["close"] * _has_close(kind))
    methods = [
        _tool(name, function, _bound(kind, name))
        for name, function in inspect.getmembers(kind, inspect.isfunction)
        if with_tools and name not in not_tools and not name.startswith("_")
    ]
    return EnvInterface(
        kind.__name__, describe_parameters(_bound(kind, "reset")), has_get_reward, tools + methods
    )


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


def _tool(name: str, function: Callable[..., Any], signature: inspect.Signature) -> ToolSpec:
    hints = typing.get_type_hints(function)
    pickled = io.BytesIO()
    _HintPickler(pickled).dump({key: hints[key] for key in hints if key in (*signature.parameters, "return")})
    return ToolSpec(name, inspect.getdoc(function), describe_parameters(signature), pickled.getvalue())


class _HintPickler(pickle.Pickler):
    """For the trainer, which lacks the file's types. Making schemas here would import torch."""

    def reducer_override(self, value: Any) -> Any:
        package = str(getattr(value, "__module__", "builtins")).partition(".")[0]
        if package in sys.stdlib_module_names or isinstance(value, Enum):
            return NotImplemented
        if inspect.isclass(value) and issubclass(value, Enum):
            return Enum, (value.__name__, {member.name: member.value for member in value})
        return type, (getattr(value, "__name__", type(value).__name__), (), {})
