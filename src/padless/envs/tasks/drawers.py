"""`env=drawers`: say which drawer holds a paper, then read the city on the paper that the drawer gave.

Each drawer's paper mentions another city, so the second turn cannot be won without the first.
"""

import re
from typing import Any


class Environment:
    def reset(self, drawers: dict[str, dict[str, str]], answer: str, **row: Any) -> None:
        self.drawers, self.city, self.is_open = drawers, answer.casefold(), False

    def step(self, reply: str) -> tuple[str, float, bool]:
        words = re.findall(r"\w+", reply.casefold())
        if self.is_open:
            cities = {held["city"].casefold() for held in self.drawers.values()}
            # Full marks for the city alone, and nothing for hedging.
            return "", 1 / len(words) if cities & set(words) == {self.city} else 0.0, True
        named = [colour for colour in self.drawers if colour in words]
        if len(named) != 1:
            return "", 0.0, True
        self.is_open, held = True, self.drawers[named[0]]
        found = f'The {named[0]} drawer holds the {held["paper"]}. It says: "{held["text"]}"'
        return f"{found}\n\nWhich city does it mention? Answer with one word.", 0.0, False
