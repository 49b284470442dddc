"""Which texts a chat template might treat specially, judged from its syntax tree."""

import re
from collections.abc import Iterator

import jinja2
from jinja2 import nodes

_ANY_TEXT = re.compile("")
# What these do to a text shows on a stand-in, or depends on a string that the template spells out.
_PLAIN_FILTERS = {"safe", "string", "tojson", "default", "replace"}
_SEARCHES = {"split", "rsplit", "replace", "startswith", "endswith"}
_TRIMS = {"trim", "strip", "lstrip", "rstrip"}
_TYPE_TESTS = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence", "true", "false"}


def risky_text(template: str) -> re.Pattern[str]:
    """Matches the strings that a template searches for, compares with or keeps in a variable."""
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except jinja2.TemplateError:
        return _ANY_TEXT
    if not _Uses(tree).are_plain():
        return _ANY_TEXT

    inside = {text for text in _strings(tree) if re.fullmatch(r"\s*[<\[/]\S+\s*", text)}
    for test in tree.find_all(nodes.Compare):
        if isinstance(test.expr, nodes.Const) and test.ops[0].op in ("in", "notin"):
            inside |= _strings(test.expr)
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            inside |= _strings(*call.args[:1])
    for step in tree.find_all(nodes.Filter):
        if step.name == "replace":
            inside |= _strings(*step.args[:1])
    whole = "|".join(map(re.escape, sorted(_strings(*tree.find_all(nodes.Compare)))))
    anywhere = [re.escape(text.strip() or text) for text in sorted(inside) if text]
    return re.compile("|".join([*anywhere, rf"\A\s*(?:{whole}|)\s*\Z"]))


class _Uses:
    """What a template does with messages' text, followed through its variables."""

    def __init__(self, tree: nodes.Template) -> None:
        self.holders = {"content"} | {arg.name for macro in tree.find_all(nodes.Macro) for arg in macro.args}
        self.nodes = list(_reached(tree))
        bindings = [binding for node in self.nodes if (binding := _binding(node))]
        while more := [new for new, values in bindings if new - self.holders and self.is_text(*values)]:
            self.holders.update(*more)

    def is_text(self, *roots: nodes.Node) -> bool:
        return bool(self.holders & (_variables(*roots) | _strings(*roots)))

    def are_plain(self) -> bool:
        """False if it measures, indexes or otherwise inspects the text, so that any row might be special."""
        return all(map(self._is_plain, self.nodes))

    def _is_plain(self, node: nodes.Node) -> bool:
        match node:
            case nodes.Filter(node=subject, name=name, args=args) if subject is None or self.is_text(node):
                return _trims_space(name, args) or (name in _PLAIN_FILTERS and _are_literal(*args))
            case nodes.Call(node=nodes.Getattr(node=subject, attr=name), args=args) if self.is_text(subject):
                return _trims_space(name, args) or (name in _SEARCHES and bool(args) and _are_literal(*args))
            case nodes.Test(name=name) if self.is_text(node):
                return name in _TYPE_TESTS
            case nodes.Getitem(node=nodes.Call(node=nodes.Getattr(attr="split" | "rsplit"))):
                return True
            case nodes.Getitem(node=subject, arg=key) if self.is_text(subject):
                return isinstance(key, nodes.Const) and isinstance(key.value, str)
            case nodes.Compare(expr=left, ops=[nodes.Operand(op="eq" | "ne", expr=right)]):
                return _are_literal(left) or _are_literal(right) or not self.is_text(node)
            case nodes.Compare(expr=left, ops=[nodes.Operand(op="in" | "notin", expr=right)]):
                listed = isinstance(right, nodes.List | nodes.Tuple) and _are_literal(right)
                return _are_literal(left) or listed or not self.is_text(node)
            case nodes.Compare():
                return not self.is_text(node)
            case nodes.For(iter=items):
                return not self.is_text(items)
        return True


def _reached(node: nodes.Node) -> Iterator[nodes.Node]:
    """Without the branches for content that is not a string, such as a list of images."""
    yield node
    children = list(node.iter_child_nodes())
    match node:
        case nodes.If(test=nodes.Test(name="string", node=subject), body=body) if _is_content(subject):
            children = [subject, *body]
    for child in children:
        yield from _reached(child)


def _is_content(node: nodes.Node) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
    return False


def _binding(node: nodes.Node) -> tuple[set[str], list[nodes.Node]] | None:
    """The names that a node sets, and what it sets them from."""
    match node:
        case nodes.Assign(target=target, node=value):
            return _variables(target), [value]
        case nodes.AssignBlock(target=target, body=body):
            return _variables(target), body
        case nodes.With(targets=targets, values=values):
            return _variables(*targets), [*values]
        case nodes.Keyword(key=name, value=value) | nodes.Pair(key=nodes.Const(value=name), value=value):
            return {name}, [value]
    return None


def _trims_space(name: str, args: list[nodes.Expr]) -> bool:
    return name in _TRIMS and _are_literal(*args) and not "".join(_strings(*args)).strip()


def _within(*roots: nodes.Node) -> list[nodes.Node]:
    return [node for root in roots for node in (root, *root.find_all(nodes.Node))]


def _are_literal(*roots: nodes.Node) -> bool:
    return all(isinstance(node, nodes.Const | nodes.List | nodes.Tuple) for node in _within(*roots))


def _strings(*roots: nodes.Node) -> set[str]:
    constants = (node.value for node in _within(*roots) if isinstance(node, nodes.Const))
    return {value for value in constants if isinstance(value, str)}


def _variables(*roots: nodes.Node) -> set[str]:
    """And attributes, which is how a namespace's variables are read."""
    found = _within(*roots)
    attributes = {node.attr for node in found if isinstance(node, nodes.Getattr | nodes.NSRef)}
    return attributes | {node.name for node in found if isinstance(node, nodes.Name)}
