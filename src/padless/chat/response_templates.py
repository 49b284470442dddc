"""Built-in response templates, which tell `tokenizer.parse_response` how a model family writes tool calls."""

import json
from pathlib import Path
from typing import Any

from padless.errors import UserError, first_line

ResponseTemplate = dict[str, Any]

CALLS_FIELD = "tool_calls"
PYTHON_SYNTAX = "python_calls"  # a `content_args` flag: the body is Python calls, to be translated to JSON

_CHATML = "<|im_start|>assistant\n"
_NAMED = {"name": "{name}", "arguments": "{content}"}
_LISTED = {"name": "{name}", "arguments": "{arguments}"}
_PYTHON = {"content": "json", "content_args": {PYTHON_SYNTAX: True}, "transform_each": True}
_MISTRAL_END = r"(?=\[TOOL_CALLS\]|</s>|\Z)"
_NEXT_MESSAGE = r"(?:<\|start\|>assistant)?"


def _build_template(anchor: str, function: Any, others: Any = None, **calls: Any) -> ResponseTemplate:
    """Build a response template for `tokenizer.parse_response`.

    `anchor` is the header of an assistant turn, and `function` maps a parsed call to its name and arguments.
    `calls` are the other settings of the `tool_calls` field, and `others` are any further fields.
    """
    calls |= {"repeats": True, "transform": {"type": "function", "function": function}}
    fields = {"content": {"close": "<|im_end|>"} if anchor == _CHATML else {}, CALLS_FIELD: calls}
    return {"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": fields | (others or {})}


def _build_tagged_arguments(key: str, first_tag: str, closer: str) -> dict[str, Any]:
    """Build response-template settings that parse arguments such as `<parameter=x>value</parameter>`.

    The regex `key` matches all that precedes the value, and starts with `first_tag`. `closer` follows the
    value. Values are not escaped and may contain these tags, so `closer` ends a value only if another
    argument or the end of the call comes next.
    """
    plain, bare_closer = f"(?!{first_tag}|{closer}).", closer.removeprefix(r"\n?")
    quoted = f"{first_tag}(?:(?!{first_tag}|{bare_closer}).)*+{bare_closer}"
    # If one value has no closing tag, no later one has: (*SKIP) avoids a quadratic search for it.
    value = f"(?P<value>(?:{plain}|{quoted})*+|.*?|.*+(*SKIP)(*FAIL))"
    pattern = rf"{key}{value}{closer}(?=\s*(?:{first_tag}|\Z))"
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


# These templates need no field for `<think>` blocks, because `ReplyParser` splits those off first.
BUILT_IN_TEMPLATES: dict[str, ResponseTemplate] = {
    # Qwen2.5 and Qwen3
    "hermes": _build_template(_CHATML, "{content}", open="<tool_call>", close="</tool_call>", content="json"),
    "qwen3_5": _build_template(
        _CHATML,
        _NAMED,
        open_pattern=r"<tool_call>(?:\s*<function=(?P<name>[^<>\n]+)>)?",
        close_pattern=r"</function>\s*</tool_call>",
        **_build_tagged_arguments(r"<parameter=(?P<key>[^<>\n]+)>\n?", "<parameter=", r"\n?</parameter>"),
    ),
    # Llama 3 writes a call as JSON with no tag, so only keys such as "name" tell it from a JSON answer.
    "llama3": _build_template(
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        {"name": "{content.name}", "arguments": "{content.parameters}"},
        open_pattern=r"<\|python_tag\|>|(?=\{\s*(?:\"type\":\s*\"function\""
        r"|\"name\":\s*\"[^\"]*\",\s*\"(?:parameters|arguments)\"))",
        content="json",
    ),
    "glm": _build_template(
        "<|assistant|>",
        _NAMED,
        open_pattern=r"<tool_call>\s*(?P<name>[^\s<]+)?",
        close="</tool_call>",
        **_build_tagged_arguments(
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "<arg_key>", "</arg_value>"
        ),
    ),
    # gpt-oss's template writes `to=functions.x` before `<|channel|>`, but the model often writes it after.
    "gpt_oss": _build_template(
        "<|start|>assistant",
        _NAMED,
        {
            "thinking": {
                "open_pattern": _NEXT_MESSAGE + r"<\|channel\|>analysis<\|message\|>",
                "close": "<|end|>",
                "repeats": True,
                "join": "\n",
            },
            "content": {
                "close_pattern": _NEXT_MESSAGE + r"<\|channel\|>(?:final|commentary)<\|message\|>"
                r"|<\|end\|>|<\|return\|>",
                "repeats": True,
                "join": "\n",
            },
        },
        open_pattern=_NEXT_MESSAGE + r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[^\s<]+)"
        r"(?:[ \w]|<\|channel\|>|<\|constrain\|>){0,40}<\|message\|>",
        close="<|call|>",
        content="json",
    ),
    "gemma4": _build_template(
        "<|turn>model\n",
        _NAMED,
        open_pattern=r"<\|tool_call>(?:call:(?P<name>[^\s<{]+))?",
        close="<tool_call|>",
        content="json",
        content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
    ),
    "mistral": _build_template(
        "[/INST]",
        _NAMED,
        {"reasoning_content": {"open": "[THINK]", "close": "[/THINK]"}},
        open_pattern=r"\[TOOL_CALLS\](?:(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\])?",
        close_pattern=_MISTRAL_END,
        content="json",
    ),
    # Mistral 7B and Nemo
    "mistral_list": _build_template(
        "[/INST]",
        _LISTED,
        open="[TOOL_CALLS]",
        close_pattern=_MISTRAL_END,
        content="json",
        transform_each=True,
    ),
    "lfm2": _build_template(
        _CHATML,
        _LISTED,
        open_pattern=r"<\|tool_call_start\|>\s*\[?",
        close_pattern=r"\]?\s*<\|tool_call_end\|>",
        **_PYTHON,
    ),
    "olmo3": _build_template(_CHATML, _LISTED, open="<function_calls>", close="</function_calls>", **_PYTHON),
    "chatml_tools": _build_template(
        _CHATML, _NAMED, open_pattern=r"<call>\s*(?P<name>[^\s<{]+)?", close="</call>", content="json"
    ),
}


def read_response_template(name: str, key: str) -> ResponseTemplate:
    """Return the built-in response template with this name, or read one from the JSON file at this path."""
    if name in BUILT_IN_TEMPLATES:
        return BUILT_IN_TEMPLATES[name]
    try:
        template = json.loads(Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key} must be one of {', '.join(BUILT_IN_TEMPLATES)}, or a JSON file: {first_line(error)}"
        ) from error
    if not isinstance(template, dict):
        raise UserError(f"{key}={name} must hold a JSON object.")
    return template
