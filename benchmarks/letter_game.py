"""The game of `turn_credit.py`: each turn shows a letter, and its number in the alphabet earns a reward.

With a `delay` of 1 in the row, each reward is paid one turn late, and the last turn pays what is still due.
"""

import random

ANSWERS = dict(zip("abcdefgh", "12345678"))
TURNS = 8


class Environment:
    """One game. Its rewards add up to the share of right answers."""

    def reset(self, seed: int, delay: int) -> str:
        self.letters, self.due = random.Random(seed).choices(list(ANSWERS), k=TURNS), [0.0] * delay
        return self.letters[-1]

    def step(self, reply: str) -> tuple[str | None, float, bool]:
        self.due.append((reply == ANSWERS[self.letters.pop()]) / TURNS)
        if self.letters:
            return self.letters[-1], self.due.pop(0), False
        return None, sum(self.due), True
