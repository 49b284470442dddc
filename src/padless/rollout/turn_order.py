"""Puts the turns of an agent's episode in an order that depends on what they say, and not on timing.

An agent's calls may overlap, so their order of arrival differs from run to run. But the order of turns
decides GAE's advantages, `Batch.turn_index` and which reply a reward function takes for the last.
"""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import NamedTuple

EXCERPT_CHARACTERS = 32  # of a reply, that another call must contain to count as quoting it


class TurnText(NamedTuple):
    """What decides the place of a turn in its episode."""

    parent: str | None  # the id of the turn whose conversation this one continues
    new_text: str  # the messages that the agent added after that turn's reply
    reply: str
    prompt_tokens: int


class TurnOrder(NamedTuple):
    """The ids of an episode's turns, in order."""

    turns: list[str]
    ends: set[str]  # the turns on which no other depends; with several, the last turn is a guess


def order_turns(turns: dict[str, TurnText]) -> TurnOrder:
    """Put each turn after those that it depends on, and the end of the longest chain last.

    A turn depends on its parent, and on any turn whose reply it quotes, such as a sub-agent's result or a
    summary.
    """
    needs = {name: [turn.parent] if turn.parent else [] for name, turn in turns.items()}
    # A short reply may be quoted by chance, so the longer one wins if two quotes contradict each other.
    for quoted in sorted(turns, key=lambda name: (-len(turns[name].reply), name)):
        if excerpt := _excerpt(turns[quoted].reply):
            quoting = {name for name, turn in turns.items() if excerpt in turn.new_text}
            for name in quoting and quoting.difference(_depth_first(needs, [quoted])):
                needs[name].append(quoted)

    depths: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():
        depths[name] = 1 + max((depths[needed] for needed in needs[name]), default=0)
    ends = turns.keys() - {needed for all_needed in needs.values() for needed in all_needed}
    ranked = sorted(ends, key=lambda name: (depths[name], turns[name].prompt_tokens, name))
    return TurnOrder(list(_depth_first(needs, ranked)), ends)


def _excerpt(reply: str) -> str:
    """Return the middle of a reply's longest line, which is likely to survive an agent's reformatting."""
    line = max(map(str.strip, reply.splitlines()), key=len, default="")
    start = max(len(line) - EXCERPT_CHARACTERS, 0) // 2
    return line[start : start + EXCERPT_CHARACTERS]


def _depth_first(needs: dict[str, list[str]], names: list[str]) -> Iterator[str]:
    """Yield `names` and everything that they need, each once and after all that it needs itself."""
    seen, stack = set(), [(name, False) for name in reversed(names)]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            yield name
        elif name not in seen:
            seen.add(name)
            stack += [(name, True), *((needed, False) for needed in reversed(needs[name]))]
