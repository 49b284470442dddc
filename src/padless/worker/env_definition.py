"""Finds the environment class and the tools in a user's file, and validates their signatures."""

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

from padless.worker.protocol import EnvInterface, ToolSpec, describe_parameters


class InvalidEnvironment(Exception):
    """The user's file defines no usable environment. The trainer puts the file's path before the message."""


class EnvDefinition:
    """The environment that a user's module defines: a class or factory, a list of tools, or both.

    `with_tools` is true for `env=tools` and false for `env=text`. `run_async` runs an awaitable to its end.
    """

    def __init__(self, module: ModuleType, with_tools: bool, run_async: Callable[[Any], Any]) -> None:
        tool_list = _find_tool_list(module) if with_tools else []
        self.tool_functions = {function.__name__: function for function in tool_list}
        self.factory = _find_factory(module)
        tools = [_describe_tool(tool.__name__, tool, inspect.signature(tool)) for tool in tool_list]

        methods: dict[str, Any] = {}
        if self.factory is not None:
            cls = _find_class(self.factory, run_async)
            self.interface = _describe_class(cls, tools, with_tools)
            self.has_close = _has_close(cls)
            methods = dict(inspect.getmembers(cls, callable))
        elif tool_list:
            self.interface = EnvInterface(None, [], False, tools)
            self.has_close = False
        else:
            problem = "must define a class with a `reset` method, or import one as `Environment`"
            if with_tools:
                problem += ", or have a list `tools = [functions]`"
            if callable(vars(module).get("run")):
                problem += ". If its run() is an agent, set env=agent"
            raise InvalidEnvironment(problem)

        tool_names = [tool.name for tool in self.interface.tools]
        if duplicates := [name for name in tool_names if tool_names.count(name) > 1]:
            raise InvalidEnvironment(f"has two tools named `{duplicates[0]}`. Rename one")

        functions = methods | self.tool_functions
        self.async_names = {name for name in functions if inspect.iscoroutinefunction(functions[name])}
        # An environment with synchronous methods needs one fixed thread, for objects like a sqlite
        # connection.
        self.needs_thread = self.factory is not None and not all(
            name in self.async_names or inspect.iscoroutinefunction(inspect.unwrap(functions[name]))
            for name in ("reset", *(tool_names if with_tools else ["step"]))
        )


def _find_tool_list(module: ModuleType) -> list[Any]:
    """Return the functions in the module's `tools` list, if it has one."""
    tools = vars(module).get("tools", [])
    if isinstance(tools, ModuleType):  # from `import tools`
        return []
    if not isinstance(tools, list | tuple) or not all(callable(t) and hasattr(t, "__name__") for t in tools):
        raise InvalidEnvironment("must make `tools` a list of functions, as in `tools = [search, add]`")
    return list(tools)


def _find_factory(module: ModuleType) -> Any:
    """Return the module's `Environment`, or else its only class with a `reset` method, or else None."""
    classes = dict.fromkeys(value for value in list(vars(module).values()) if inspect.isclass(value))
    candidates = [cls for cls in classes if cls.__module__ == module.__name__ and hasattr(cls, "reset")]
    named = vars(module).get("Environment")
    # An imported `Environment` may be only a base class, or something unrelated such as Jinja's.
    is_imported = inspect.isclass(named) and named.__module__ != module.__name__
    if is_imported and (not hasattr(named, "reset") or any(named in cls.__mro__ for cls in candidates)):
        named = None
    if named is not None:
        return named
    if len(candidates) > 1:
        names = ", ".join(cls.__name__ for cls in candidates)
        raise InvalidEnvironment(
            f"has several classes with `reset`: {names}. Add the line `Environment = <class>` to choose one"
        )
    return candidates[0] if candidates else None


def _find_class(factory: Any, run_async: Callable[[Any], Any]) -> Any:
    """Return the class of the factory's instances. A factory function is called once to find out."""
    if not callable(factory) or not _accepts(inspect.signature(factory), 0):
        raise InvalidEnvironment(
            "must define an environment that can be constructed without arguments. "
            "Take the row's columns in `reset` instead"
        )
    if inspect.isclass(factory):
        return factory
    instance = factory()
    if _has_close(type(instance)):
        with suppress(AttributeError):  # `close` may use an attribute that only `reset` sets
            closing = instance.close()
            if inspect.isawaitable(closing):
                run_async(closing)
    return type(instance)


def _has_close(cls: type) -> bool:
    """Return whether the class has `close(self)`. One with an argument, as `close(self, door)`, is a tool."""
    return callable(getattr(cls, "close", None)) and _accepts(_bound_signature(cls, "close"), 0)


def _describe_class(cls: Any, listed_tools: list[ToolSpec], with_tools: bool) -> EnvInterface:
    """Validate an environment class's methods, and return its `reset` parameters and its tools.

    Under `env=tools`, every public method but `reset`, `get_reward` and `close` is a tool.
    """
    if not callable(getattr(cls, "reset", None)):
        raise InvalidEnvironment(f"must give {cls.__name__} a method reset(self, **row)")
    if not with_tools:
        if not callable(getattr(cls, "step", None)):
            raise InvalidEnvironment(
                f"must give {cls.__name__} a method step(self, reply), or be run with env=tools"
            )
        if not _accepts(_bound_signature(cls, "step"), 1):
            raise InvalidEnvironment(f"must have {cls.__name__}.step take one argument, the model's reply")
    has_get_reward = callable(getattr(cls, "get_reward", None))
    if has_get_reward and not _accepts(_bound_signature(cls, "get_reward"), 0):
        raise InvalidEnvironment(f"must have {cls.__name__}.get_reward take no argument besides self")

    tools = list(listed_tools)
    if with_tools:
        reserved = ("reset", "get_reward", "close") if _has_close(cls) else ("reset", "get_reward")
        for name, function in inspect.getmembers(cls, inspect.isfunction):
            if name not in reserved and not name.startswith("_"):
                tools.append(_describe_tool(name, function, _bound_signature(cls, name)))
    reset_parameters = describe_parameters(_bound_signature(cls, "reset"))
    return EnvInterface(cls.__name__, reset_parameters, has_get_reward, tools)


def _bound_signature(cls: type, name: str) -> inspect.Signature:
    """Return the signature that a method has on an instance, without constructing one."""
    method = inspect.getattr_static(cls, name)
    return inspect.signature(method.__get__(object(), cls) if hasattr(method, "__get__") else method)


def _accepts(signature: inspect.Signature, num_arguments: int) -> bool:
    try:
        signature.bind(*[None] * num_arguments)
    except TypeError:
        return False
    return True


def _describe_tool(name: str, function: Callable[..., Any], signature: inspect.Signature) -> ToolSpec:
    hints = typing.get_type_hints(function)
    pickled = io.BytesIO()
    _HintPickler(pickled).dump({key: hints[key] for key in hints if key in (*signature.parameters, "return")})
    return ToolSpec(name, inspect.getdoc(function), describe_parameters(signature), pickled.getvalue())


class _HintPickler(pickle.Pickler):
    """Pickles a tool's type hints, replacing each type from outside the standard library with a stand-in.

    The hints go to the trainer, which builds the tool's JSON schema, so that this subprocess need not import
    transformers and torch. The trainer cannot import the user's types, so an enum is rebuilt from its members
    and any other type from its name.
    """

    def reducer_override(self, value: Any) -> Any:
        package = str(getattr(value, "__module__", "builtins")).partition(".")[0]
        if package in sys.stdlib_module_names or isinstance(value, Enum):
            return NotImplemented
        if inspect.isclass(value) and issubclass(value, Enum):
            return Enum, (value.__name__, {member.name: member.value for member in value})
        return type, (getattr(value, "__name__", type(value).__name__), (), {})
