"""Tool calls in Python's syntax, such as `put(text='hi', n=2)`, which LFM2 and OLMo 3 write.

`ast` cannot read them: tools have names such as `web-search`, arguments such as `from`, and the chat
templates mix Python's literals with JSON's and leave newlines raw.
"""

import json
import re

_TOKEN = re.compile(
    r"""(?P<quote>'''|\"\"\"|'|")(?P<string>(?:\\.|[^\\])*?)(?:(?P=quote)|(?P<unclosed>\\?\Z))"""
    r"|(?P<word>[^\W\d][\w.-]*)\s*(?P<mark>[(=])?"
    r"|(?P<end>\))\s*,?",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t"))
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def calls_as_json(text: str) -> str:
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

    return f"[{_TOKEN.sub(translate, text).rstrip().removesuffix(',')}]"


def _unescape(escape: re.Match[str]) -> str:
    """As in Python, a backslash that starts no known escape stays."""
    return chr(int(escape[1][1:], 16)) if escape[1][1:] else _ESCAPED.get(escape[1], escape[0])
