"""The tree that an agent's calls form, in which each message that several calls start with occurs once.

A logged call has the `messages` that are new in it, and its `reply`. Before them comes the conversation of
the call `parent`, with that call's reply. If the call has `repeats`, it is instead the first
`repeats["messages"]` messages of the conversation of the call `repeats["call"]`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

from padless.chat.readable import dialogue_text

Call = dict[str, Any]  # an entry of a sample's `calls`
MAX_INDENT = 4  # an agent that rewrites its history branches at every call


@dataclass(eq=False)
class Node:
    """One message of the tree, with the index of the first call that has it."""

    message: dict[str, Any]
    call: int
    is_sampled: bool = False  # whether it is that call's reply
    parent: "Node | None" = None
    length: int = 0  # the number of messages from the start of the conversation to this one
    children: dict[str, "Node"] = field(default_factory=dict)  # by their messages, as JSON


@dataclass(frozen=True)
class Branch:
    """Messages that follow each other, both in a conversation and in the order of the calls."""

    heading: str  # says what comes before the first message. It is empty for the episode's first branch
    depth: int  # how far to indent it
    nodes: list[Node]


def drop_repeats(calls: Sequence[Call]) -> list[Call]:
    """Return the calls without the leading messages that an earlier call has too, such as a system prompt."""
    shortened = []
    for call, (start, added) in zip(calls, _walk(calls)):
        if len(added) <= len(call["messages"]):
            repeats = {"call": start.call, "messages": start.length}
            call = call | {"repeats": repeats, "messages": [node.message for node in added[:-1]]}
        shortened.append(call)
    return shortened


def reply_indices(calls: Sequence[Call]) -> list[int]:
    """Return the index of each call's reply among the messages of its conversation."""
    return [added[-1].length - 1 for _, added in _walk(calls)]


def find_branches(calls: Sequence[Call]) -> list[Branch]:
    """Return each message once, in the calls' order. A sub-agent or a summary starts a deeper branch."""
    branches: list[Branch] = []
    depths: dict[Node, int] = {}
    continued: set[Node] = set()
    for start, added in _walk(calls):
        if not branches:
            branches.append(Branch("", 0, []))
        elif start is not branches[-1].nodes[-1]:
            if start.is_sampled:
                verb = "Branches from" if start in continued else "Continues"
                heading = f"{verb} the reply of call {start.call + 1}"
            elif start.length:
                shared = f"{start.length} messages" if start.length > 1 else "message"
                heading = f"Starts with the first {shared} of call {start.call + 1}"
            else:
                heading = "Starts a new conversation"
            branches.append(Branch(heading, min(depths.get(start, 0) + (start in continued), MAX_INDENT), []))
        branches[-1].nodes.extend(added)
        depths |= dict.fromkeys(added, branches[-1].depth)
        continued.update([start, *added[:-1]])
    return branches


def tree_text(calls: Sequence[Call]) -> str:
    """Return an episode's calls as indented text."""
    blocks = []
    for branch in find_branches(calls):
        lines = [f"[{branch.heading}]"] if branch.heading else []
        for node in branch.nodes:
            role = f"assistant, call {node.call + 1}" if node.is_sampled else node.message.get("role")
            lines.append(dialogue_text([node.message | {"role": role}]))
        blocks.append(indent("\n".join(lines), "│ " * branch.depth, lambda _: True))
    return "\n".join(blocks)


def _walk(calls: Sequence[Call]) -> Iterator[tuple[Node, list[Node]]]:
    """Yield, for each call, the last message that it shares with earlier calls, and those that it adds."""
    root, replies = Node({}, 0), list[Node]()
    for index, call in enumerate(calls):
        node = root if call["parent"] is None else replies[call["parent"]]
        if repeats := call.get("repeats"):
            node = replies[repeats["call"]]
            while node.parent and node.length > repeats["messages"]:
                node = node.parent
        start, added = node, []
        for position, message in enumerate([*call["messages"], call["reply"]]):
            key = json.dumps(message, sort_keys=True, default=str)
            is_reply = position == len(call["messages"])  # two calls that sample the same are still two
            if key in node.children and not is_reply:
                start = node = node.children[key]
            else:
                added.append(Node(message, index, is_reply, node, node.length + 1))
                node.children.setdefault(key, added[-1])
                node = added[-1]
        replies.append(node)
        yield start, added
