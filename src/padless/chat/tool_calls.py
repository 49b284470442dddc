"""Parse the tool calls in a sampled reply, one at a time, by the `tool_calls` field of a response template.

transformers' `parse_response` fails entirely on one bad call, accepts an unclosed call, and ends a call at a
closing tag that an argument only quotes. So each call is delimited here, and transformers parses its body.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from uuid import uuid4

import regex

from padless.chat.response_templates import CALLS_FIELD, PYTHON_SYNTAX, ResponseTemplate

MAX_DEPTH = 32  # of nesting in a call's arguments
MAX_RETRIES = 256  # later closing tags tried per reply, which bounds the time for a reply that repeats a tag
# The errors that the model is shown for a bad call.
UNCLOSED = "The tool call is not closed."
MALFORMED = "The tool call is malformed."
NOT_JSON = "The tool call is not valid JSON."
ONE_CALL = "Make one tool call at a time."
_SEPARATOR = uuid4().hex  # occurs in no reply

Match = Any  # a match of the `regex` module, which has no type stubs


class ParsedCall(NamedTuple):
    """A tool call read from a reply: its name and arguments, or the reason why it cannot be read."""

    text: str  # as the model wrote it
    name: str = ""
    arguments: dict[str, Any] | None = None
    error: str | None = None


class ToolCallFormat:
    """A response template's syntax for tool calls: the opening and closing patterns, and the body's parser.

    The constructor raises ValueError if the template is invalid.
    """

    def __init__(self, tokenizer: Any, template: ResponseTemplate, tools: list[Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer, self._tools = tokenizer, tools
        field = load_response_template(template).fields[CALLS_FIELD]
        self.opener, self.closer = field.open_re, field.close_re
        if not self.opener:
            raise ValueError(f"The response template's {CALLS_FIELD} field needs `open` or `open_pattern`.")
        self._is_python = bool(field.content_args.get(PYTHON_SYNTAX))
        pattern = field.content_args.get("tag_pattern") if field.content == "xml-inline" else None
        self._argument_pattern = regex.compile(pattern, regex.DOTALL) if pattern else None
        # Whether argument values are raw, unescaped text between tags, as in <arg_value>text</arg_value>.
        self.has_bare_values = bool(pattern and pattern.startswith("<"))

        # Build a response template that parses a single call, given as the regex groups of its tags (such as
        # the tool's name) and then its body, joined by `_SEPARATOR`.
        closer_groups = self.closer.groupindex if self.closer else {}
        self._capture_names = list({**self.opener.groupindex, **closer_groups})
        head = "".join(f"(?P<{name}>.*?){_SEPARATOR}" for name in self._capture_names)
        settings = template["fields"][CALLS_FIELD]
        body = {key: value for key, value in settings.items() if not key.startswith(("open", "close"))}
        self._body_template = load_response_template(
            {"start_anchor": _SEPARATOR, "fields": {CALLS_FIELD: body | {"open_pattern": _SEPARATOR + head}}}
        )

    def parse(self, body: str, captures: dict[str, str]) -> list[tuple[str, dict[str, Any]]]:
        """Return the (name, arguments) of each call in `body`. A malformed body may raise any exception."""
        head = [captures.get(name, "") for name in self._capture_names]
        text = _SEPARATOR.join(["", *head, python_calls_to_json(body) if self._is_python else body])
        parsed = self._tokenizer.parse_response(text, self._body_template, prefix="", tools=self._tools)
        first, *others = map(_validate_call, _flatten(parsed[CALLS_FIELD]))
        if self._argument_pattern and (self._skips_text(body) or self._has_unclosed_value(body, *first)):
            raise ValueError
        return [first, *others]

    def count_open_calls(self, text: str) -> int:
        """Return the number of tool-call opening tags in `text` minus the number of closing tags."""
        return len(self.opener.findall(text)) - len(self.closer.findall(text) if self.closer else ())

    def _skips_text(self, body: str) -> bool:
        """Return whether an XML-style call has text outside its argument tags, which parsing would drop."""
        assert self._argument_pattern
        rest = self._argument_pattern.sub("", body).strip(", \t\n\r")
        is_closing_tag = regex.fullmatch(r"</\w+>", rest) and rest not in self._argument_pattern.pattern
        return bool(rest and not is_closing_tag)

    def _has_unclosed_value(self, body: str, name: str, arguments: dict[str, Any]) -> bool:
        """Return whether an XML-style argument lacks its closing tag, and so swallowed a later argument.

        A value that merely quotes such tags does not count.
        """
        pattern = self._argument_pattern
        assert pattern
        if not self.has_bare_values:
            return False
        starts = {match.start() for match in pattern.finditer(body)}
        nested_keys = {m["key"] for m in pattern.finditer(body, overlapped=True) if m.start() not in starts}
        if self.opener.search(body):
            return bool(nested_keys) and self.count_open_calls(body) > 0
        functions = (tool.get("function", tool) for tool in self._tools)
        schema = next((f.get("parameters") or {} for f in functions if f.get("name") == name), {})
        missing_keys = schema.get("properties", {}).keys() - arguments.keys()
        return bool(nested_keys & missing_keys)


class ToolCallReader:
    """Finds and parses the tool calls in one reply. `text` includes the final stop token, `terminator`."""

    def __init__(self, call_format: ToolCallFormat, text: str, terminator: str) -> None:
        self._format, self._text, self._terminator = call_format, text, terminator
        self._retries_left = MAX_RETRIES

    def read(self, opener: Match) -> tuple[int, list[ParsedCall]]:
        """Parse the tool-call block whose opening tag is the regex match `opener`.

        Return the block's end offset and its calls, since some formats put several calls in one block.
        """
        text, has_closer = self._text, bool(self._format.closer)
        end_of_reply = max(opener.end(), len(text) - len(self._terminator))
        closers = self._iter_closers(opener) if has_closer else [None]
        failure = None
        for closer in closers:
            body_end, end = closer.span() if closer else (end_of_reply, end_of_reply)
            captures = _get_captures(opener) | _get_captures(closer)
            try:
                first, *others = self._format.parse(text[opener.end() : body_end], captures)
            except Exception as error:
                failure = failure or (end, _describe_failure(error.__cause__, has_closer))
            else:
                first_call = ParsedCall(self._get_call_text(opener, end), *first)
                return end, [first_call, *(ParsedCall("", *other) for other in others)]
        end, reason = failure or (end_of_reply, UNCLOSED)
        name = _get_captures(opener).get("name", "")
        return end, [ParsedCall(self._get_call_text(opener, end), name, error=reason)]

    def find_outside(self, pattern: Any, start: int) -> Match | None:
        """Return the first match of `pattern` from `start` on that is not inside a valid tool call."""
        while (match := pattern.search(self._text, start)) and self._retries_left > 0:
            opener = self._format.opener.search(self._text, start)
            if not opener or opener.start() >= match.start():
                break
            self._retries_left -= 1
            end, (call, *_) = self.read(opener)
            start = max(opener.end() if call.error else end, opener.start() + 1)
            if call.error and start > match.start():
                break
        return match

    def _iter_closers(self, opener: Match) -> Iterator[Match]:
        """Yield each closing tag that may end the tool call. A tag may also be quoted in an argument."""
        syntax, text, previous = self._format, self._text, None
        for closer in syntax.closer.finditer(text, opener.end()):
            if previous:
                self._retries_left -= 1
                if self._retries_left < 0:
                    return
                # Stop at the next call's opening tag, unless the closing tags so far belong to calls that an
                # argument quotes. Otherwise a malformed call would swallow the next one.
                gap = previous.end(), closer.start()
                next_call = syntax.has_bare_values and syntax.opener.search(text, *gap)
                if next_call and syntax.count_open_calls(text[opener.end() : previous.end()]) < 0:
                    return
            previous = closer
            yield closer

    def _get_call_text(self, opener: Match, end: int) -> str:
        return self._text[opener.start() : end].removesuffix(self._terminator)


def _get_captures(match: Match | None) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text is not None} if match else {}


def _describe_failure(cause: BaseException | None, has_closer: bool) -> str:
    if not isinstance(cause, json.JSONDecodeError):
        return MALFORMED
    # In a format without a closing tag, a call runs to the reply's end, so a second one shows up as extra
    # JSON.
    if not has_closer and cause.msg == "Extra data" and "{" in cause.doc[cause.pos :]:
        return ONE_CALL
    return NOT_JSON


def _flatten(value: Any) -> list[Any]:
    return [item for part in value for item in _flatten(part)] if isinstance(value, list) else [value]


def _validate_call(call: Any) -> tuple[str, dict[str, Any]]:
    """Return a call's name and arguments, or raise. transformers accepts any JSON as a call, even `[1]`."""
    function = call.get("function", call)
    name = function["name"]
    arguments = {} if function.keys() == {"name"} else function["arguments"]
    if not (isinstance(name, str) and name and isinstance(arguments, dict)) or _is_too_deep(arguments):
        raise ValueError
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # rejects NaN and surrogates
    return name, arguments


def _is_too_deep(value: Any, levels_left: int = MAX_DEPTH) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels_left or any(_is_too_deep(item, levels_left - 1) for item in items)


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
    """Translate calls such as `put(text='hi', n=2)` to a JSON list of `{"name": ..., "arguments": ...}`.

    LFM2 and OLMo 3 write calls this way. `ast` cannot parse them: tools have names such as `web-search` and
    arguments such as `from`, and the templates mix Python's literals with JSON's and leave newlines raw.
    Malformed text gives invalid JSON, or raises ValueError.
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
    """Decode one backslash escape. As in Python, an unknown escape keeps its backslash."""
    hex_digits = escape[1][1:]
    return chr(int(hex_digits, 16)) if hex_digits else _ESCAPED.get(escape[1], escape[0])
