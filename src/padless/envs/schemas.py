"""A tool's JSON schema, as transformers makes it from its type hints and docstring."""

import pickle
from inspect import Parameter, Signature
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from padless.errors import UserError, first_line
from padless.terminal import printable
from padless.worker.protocol import Tool


def schema(tool: Tool, path: str) -> dict[str, Any]:
    hints = pickle.loads(tool.hints)
    double: Any = lambda: None  # noqa: E731
    double.__name__, double.__doc__, double.__annotations__ = tool.name, tool.doc, hints
    double.__signature__ = _signature(tool, hints)
    try:
        return get_json_schema(double)
    except (DocstringParsingException, TypeHintParsingException, ValueError) as error:
        raise UserError(
            f"{tool.name}() in {path} cannot be a tool. {printable(first_line(error))}\n"
            "A tool needs type hints, and a docstring that lists its arguments under `Args:`. Each public "
            "method but reset, get_reward and close is a tool: begin a helper's name with an underscore."
        ) from error


def accepts(tool: Tool, arguments: dict[str, Any]) -> bool:
    try:
        _signature(tool, {}).bind(**arguments)
    except TypeError:
        return False
    return True


def _signature(tool: Tool, hints: dict[str, Any]) -> Signature:
    return Signature(
        [
            Parameter(name, kind, annotation=hints.get(name, Parameter.empty)).replace(
                default=Parameter.empty if required else None
            )
            for name, kind, required in tool.parameters
        ]
    )
