"""`env=drawers`: a game of two turns. The model names the drawer that holds a paper, and is shown what is in
that drawer. Then it names the city that the paper mentions.

Each drawer's paper mentions a different city, so the second turn cannot be won without the first.
"""

import re
from typing import Any


class Environment:
    """One game. The row gives the drawers' contents and the right city."""

    def reset(self, drawers: dict[str, dict[str, str]], answer: str, **row: Any) -> None:
        self.drawers, self.city, self.is_open = drawers, answer.casefold(), False

    def step(self, reply: str) -> tuple[str, float, bool]:
        words = re.findall(r"\w+", reply.casefold())
        if self.is_open:
            cities = {drawer["city"].casefold() for drawer in self.drawers.values()}
            # The city alone gets the full reward. More words get less, and a second city gets nothing.
            return "", 1 / len(words) if cities & set(words) == {self.city} else 0.0, True
        named = [colour for colour in self.drawers if colour in words]
        if len(named) != 1:
            return "", 0.0, True
        self.is_open = True
        drawer = self.drawers[named[0]]
        found = f'The {named[0]} drawer holds the {drawer["paper"]}. It says: "{drawer["text"]}"'
        return f"{found}\n\nWhich city does it mention? Answer with one word.", 0.0, False
