"""TextArena's "Guess The Number" as a text environment. It needs `pip install textarena`.

    python recipes/grpo.py env=text env.path=examples/textarena_game.py

Another game for one player needs only its name here, if it draws all its random numbers in `reset`.
"""

import threading
from typing import Any

import textarena

GAME = "GuessTheNumber-v0-raw"  # raw: each message once, since the dialogue holds the history
# TextArena seeds and draws from the global `random`, and episodes run on concurrent threads.
SEEDING = threading.Lock()


class Environment:
    def reset(self, seed: int, **row: Any) -> str:
        with SEEDING:
            self.game = textarena.make(GAME)
            self.game.reset(num_players=1, seed=seed)
        return self._observation()

    def step(self, reply: str) -> tuple[str, float, bool]:
        done, _ = self.game.step(reply)
        return self._observation(), self.game.close()[0][0] if done else 0.0, done

    def _observation(self) -> str:
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)
