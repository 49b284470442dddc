"""Tool calls in Python's syntax, such as `put(text='hi', n=2)`, which LFM2 and OLMo 3 write.

`ast` cannot read them: tools have names such as `web-search`, arguments such as `from`, and the chat
templates mix Python's literals with JSON's and leave newlines raw.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from uuid import uuid4

import regex

from padless.chat.response_templates import CALLS_FIELD, PYTHON_SYNTAX, ResponseTemplate

_PYTHON_TOKEN = re.compile(
    r"""(?P<quote>'''|\"\"\"|'|")(?P<string>(?:\\.|[^\\])*?)(?:(?P=quote)|(?P<unclosed>\\?\Z))"""
    r"|(?P<word>[^\W\d][\w.-]*)\s*(?P<mark>[(=])?"
    r"|(?P<end>\))\s*,?",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t"))
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def python_calls_to_json(text: str) -> str:
    """From calls with commas or newlines between them, a JSON list of `{"name": ..., "arguments": ...}`.

    Text that is no such calls gives invalid JSON, or raises ValueError.
    """
    in_call = False

    def translate(token: re.Match[str]) -> str:
        nonlocal in_call
        if token["unclosed"] is not None:
            raise ValueError("A string is not closed.")
        if token["quote"]:
            return json.dumps(_ESCAPE.sub(_unescape, token["string"]))
        if token["mark"] == "=":
            return f'"{token["word"]}":'
        if token["word"] and not token["mark"]:
            return _CONSTANTS.get(token["word"], token["word"])
        if in_call != bool(token["end"]):
            raise ValueError("A call is within another.")
        in_call = not in_call
        return f'{{"name": "{token["word"]}", "arguments": {{' if in_call else "}},"

    return f"[{_PYTHON_TOKEN.sub(translate, text).rstrip().removesuffix(',')}]"


def _unescape(escape: re.Match[str]) -> str:
    """As in Python, a backslash that starts no known escape stays."""
    return chr(int(escape[1][1:], 16)) if escape[1][1:] else _ESCAPED.get(escape[1], escape[0])


# MERGED: Reading tool calls from a reply, one at a time, by the `tool_calls` field of a response template.
# MERGED: `parse_response` fails whole on one bad call, takes an unclosed one as closed, and ends a call at a closing
# MERGED: tag that an argument only quotes. So each call is delimited here, and transformers parses only its body.

MAX_DEPTH = 32  # of a call's arguments
MAX_RETRIES = 256  # later closers tried in one reply, so that a reply that repeats a tag stays quick to read
UNCLOSED = "The tool call is not closed."
MALFORMED = "The tool call is malformed."
NOT_JSON = "The tool call is not valid JSON."
ONE_CALL = "Make one tool call at a time."
_SEPARATOR = uuid4().hex  # in no reply

Match = Any  # of the `regex` module


class ParsedCall(NamedTuple):
    written: str
    name: str = ""
    arguments: dict[str, Any] | None = None
    error: str | None = None


class ToolCallFormat:
    """Parses the body of a call. Raises ValueError for a faulty `template`."""

    def __init__(self, tokenizer: Any, template: ResponseTemplate, tools: list[Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer, self._tools = tokenizer, tools
        field = load_response_template(template).fields[CALLS_FIELD]
        self.opener, self.closer = field.open_re, field.close_re
        if not self.opener:
            raise ValueError(f"{CALLS_FIELD} needs `open` or `open_pattern`.")
        self._is_python = bool(field.content_args.get(PYTHON_SYNTAX))
        pattern = field.content == "xml-inline" and field.content_args.get("tag_pattern")
        self._argument = regex.compile(pattern, regex.DOTALL) if pattern else None
        # Between tags, as in <arg_value>text</arg_value>, nothing is escaped.
        self.has_bare_values = bool(pattern and pattern.startswith("<"))

        # The same field, but opened by the delimiters' captures, and closed only by the end of the text.
        self._captures = list({**self.opener.groupindex, **(self.closer.groupindex if self.closer else {})})
        head = "".join(f"(?P<{name}>.*?){_SEPARATOR}" for name in self._captures)
        body = {
            k: v for k, v in template["fields"][CALLS_FIELD].items() if not k.startswith(("open", "close"))
        }
        self._body = load_response_template(
            {"start_anchor": _SEPARATOR, "fields": {CALLS_FIELD: body | {"open_pattern": _SEPARATOR + head}}}
        )

    def parse(self, body: str, captures: dict[str, str]) -> list[tuple[str, dict[str, Any]]]:
        """Names and arguments. Each of the content parsers raises an error of its own."""
        head = [captures.get(name, "") for name in self._captures]
        text = _SEPARATOR.join(["", *head, python_calls_to_json(body) if self._is_python else body])
        found = self._tokenizer.parse_response(text, self._body, prefix="", tools=self._tools)[CALLS_FIELD]
        first, *others = map(_validate_call, _flatten(found))
        if self._argument and (self._skips_text(body) or self._lacks_a_closer(body, *first)):
            raise ValueError
        return [first, *others]

    def depth(self, body: str) -> int:
        """How many more calls the text opens than it closes."""
        return len(self.opener.findall(body)) - len(self.closer.findall(body) if self.closer else ())

    def _skips_text(self, body: str) -> bool:
        """The XML parser passes over what it cannot read, which would lose an argument without a word."""
        assert self._argument
        rest = self._argument.sub("", body).strip(", \t\n\r")
        is_closing_tag = regex.fullmatch(r"</\w+>", rest) and rest not in self._argument.pattern
        return bool(rest and not is_closing_tag)

    def _lacks_a_closer(self, body: str, name: str, arguments: dict[str, Any]) -> bool:
        """Whether a value runs on into another argument or call, and does not just quote their tags."""
        assert self._argument
        if not self.has_bare_values:
            return False
        own = {match.start() for match in self._argument.finditer(body)}
        within = {m["key"] for m in self._argument.finditer(body, overlapped=True) if m.start() not in own}
        if self.opener.search(body):
            return bool(within) and self.depth(body) > 0
        functions = (tool.get("function", tool) for tool in self._tools)
        schema = next((each.get("parameters") or {} for each in functions if each.get("name") == name), {})
        return bool(within & schema.get("properties", {}).keys() - arguments.keys())


class ToolCallReader:
    """Reads the calls of one reply. `text` ends with its `terminator`."""

    def __init__(self, form: ToolCallFormat, text: str, terminator: str) -> None:
        self._form, self._text, self._terminator = form, text, terminator
        self._retries = MAX_RETRIES

    def read(self, opener: Match) -> tuple[int, list[ParsedCall]]:
        """Where the call ends, and the call or its error. Some formats hold several in one list."""
        form, text = self._form, self._text
        end_of_reply = max(opener.end(), len(text) - len(self._terminator))
        failure = None
        for closer in self._closers(opener) if form.closer else [None]:
            stop, end = closer.span() if closer else (end_of_reply, end_of_reply)
            captures = _get_captures(opener) | _get_captures(closer)
            try:
                first, *others = form.parse(text[opener.end() : stop], captures)
            except Exception as error:
                failure = failure or (end, _describe_failure(error.__cause__, bool(form.closer)))
            else:
                return end, [
                    ParsedCall(self._written(opener, end), *first),
                    *(ParsedCall("", *each) for each in others),
                ]
        end, reason = failure or (end_of_reply, UNCLOSED)
        return end, [
            ParsedCall(self._written(opener, end), _get_captures(opener).get("name", ""), error=reason)
        ]

    def find_outside(self, pattern: Any, start: int) -> Match | None:
        """The first match from `start` on that is not within a valid call."""
        while (match := pattern.search(self._text, start)) and self._retries > 0:
            opener = self._form.opener.search(self._text, start)
            if not opener or opener.start() >= match.start():
                break
            self._retries -= 1
            end, (call, *_) = self.read(opener)
            start = max(opener.end() if call.error else end, opener.start() + 1)
            if call.error and start > match.start():
                break
        return match

    def _closers(self, opener: Match) -> Iterator[Match]:
        """The first closer, and then those that end the call if an argument quotes the ones before."""
        form, text, before = self._form, self._text, None
        for closer in form.closer.finditer(text, opener.end()):
            if before:
                self._retries -= 1
                # A bare value must not take in the next call, unless it has opened one that it quotes.
                starts_anew = form.has_bare_values and form.opener.search(text, before.end(), closer.start())
                if self._retries < 0 or (starts_anew and form.depth(text[opener.end() : before.end()]) < 0):
                    return
            yield (before := closer)

    def _written(self, opener: Match, end: int) -> str:
        return self._text[opener.start() : end].removesuffix(self._terminator)


def _get_captures(match: Match | None) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text is not None} if match else {}


def _describe_failure(cause: BaseException | None, has_closer: bool) -> str:
    if not isinstance(cause, json.JSONDecodeError):
        return MALFORMED
    # A call without a closer runs to the reply's end, so a second one is within it.
    return (
        ONE_CALL
        if not has_closer and cause.msg == "Extra data" and "{" in cause.doc[cause.pos :]
        else NOT_JSON
    )


def _flatten(value: Any) -> list[Any]:
    return [item for part in value for item in _flatten(part)] if isinstance(value, list) else [value]


def _validate_call(call: Any) -> tuple[str, dict[str, Any]]:
    """The parser passes on any JSON, such as `[1]`."""
    function = call.get("function", call)
    name = function["name"]
    arguments = {} if function.keys() == {"name"} else function["arguments"]
    if not (isinstance(name, str) and name and isinstance(arguments, dict)) or _is_too_deep(
        arguments, MAX_DEPTH
    ):
        raise ValueError
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # no NaN, no half a character
    return name, arguments


def _is_too_deep(value: Any, allowed: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not allowed or any(_is_too_deep(item, allowed - 1) for item in items)
