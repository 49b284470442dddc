"""Which texts a chat template might treat specially, judged from its syntax tree."""

import re

import jinja2
from jinja2 import nodes

_ANY_TEXT = re.compile("")
# What these do to a text shows on a stand-in, or depends on a string that the template spells out.
_PLAIN_FILTERS = {"trim", "safe", "string", "default", "replace", "list", "selectattr", "map", "join"}
_PLAIN_METHODS = {"strip", "lstrip", "rstrip", "split", "rsplit", "replace", "startswith", "endswith"}


def risky_text(template: str) -> re.Pattern[str]:
    """Matches the strings that a template searches for, compares with or keeps in a variable."""
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except jinja2.TemplateError:
        return _ANY_TEXT
    if _inspects_text(tree):
        return _ANY_TEXT

    inside = {text for text in _strings(tree) if re.fullmatch(r"\s*[<\[/]\S+\s*", text)}
    for test in tree.find_all(nodes.Compare):
        if isinstance(test.expr, nodes.Const) and test.ops[0].op in ("in", "notin"):
            inside |= _strings(test.expr)
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and not call.node.attr.endswith(("strip", "get", "append")):
            inside |= _strings(*call.args[:1])
    for step in tree.find_all(nodes.Filter):
        if step.name == "replace":
            inside |= _strings(*step.args[:1])
    whole = _strings(*tree.find_all(nodes.Operand))
    anywhere = [re.escape(text.strip() or text) for text in sorted(inside) if text]
    return re.compile("|".join([*anywhere, rf"\A(?:{'|'.join(map(re.escape, sorted(whole)))})\Z"]))


def _within(*roots: nodes.Node) -> list[nodes.Node]:
    return [node for root in roots for node in (root, *root.find_all(nodes.Node))]


def _strings(*roots: nodes.Node) -> set[str]:
    constants = (node.value for node in _within(*roots) if isinstance(node, nodes.Const))
    return {value for value in constants if isinstance(value, str)}


def _name(node: nodes.Node) -> str | None:
    """Of a variable, an attribute or a key."""
    match node:
        case nodes.Name(name=name) | nodes.NSRef(attr=name) | nodes.Getattr(attr=name):
            return name
        case nodes.Const(value=str(name)):
            return name
    return None


def _inspects_text(tree: nodes.Template) -> bool:
    """Whether it measures, indexes or compares a message's text, so that any row might be an exception."""
    holders = {"content"} | {each.name for macro in tree.find_all(nodes.Macro) for each in macro.args}

    def is_text(node: nodes.Node | None) -> bool:
        return node is not None and any(_name(part) in holders for part in _within(node))

    assignments = [(_name(each.target), each.node) for each in tree.find_all(nodes.Assign)]
    while more := {name for name, value in assignments if name and is_text(value)} - holders:
        holders |= more

    def inspects(node: nodes.Node) -> bool:
        match node:
            case nodes.Filter(node=subject, name=name):
                return name not in _PLAIN_FILTERS and is_text(subject)
            case nodes.Call(node=nodes.Getattr(node=subject, attr=method)):
                return method not in _PLAIN_METHODS and is_text(subject)
            case nodes.Getitem(node=subject, arg=place):  # but not a key, or a part of what `split` returns
                return not (_name(place) or isinstance(subject, nodes.Call)) and is_text(subject)
            case nodes.Compare(expr=left, ops=[nodes.Operand(op=how, expr=right), *_]):
                texts = is_text(left) + is_text(right)
                return texts > (how in ("eq", "ne", "in", "notin"))
        return False

    return any(map(inspects, _within(tree)))
