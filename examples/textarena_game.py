"""TextArena's "Guess The Number" as a text environment. It needs `pip install textarena`.

    python recipes/grpo.py env=text env.path=examples/textarena_game.py

To use another single-player game, change GAME and SETTINGS. A game gives its reward only when it ends, so
its turn limit must not exceed `env.max_turns`.
"""

from typing import Any

import textarena

GAME = "GuessTheNumber-v0-raw"  # a raw game does not repeat old messages, which the dialogue already has
SETTINGS = {"max_turns": 10}  # the default of env.max_turns


class Environment:
    """One TextArena game, in which each of the model's replies is a move."""

    def reset(self, seed: int, **row: Any) -> str:
        self.game = textarena.make(GAME, **SETTINGS)
        self.game.reset(num_players=1, seed=seed)
        return self._observation()

    def step(self, reply: str) -> tuple[str, float, bool]:
        done, _ = self.game.step(reply)
        return self._observation(), self._reward() if done else 0.0, done

    def _reward(self) -> float:
        rewards, details = self.game.close()
        # TextArena rewards the progress of a player who forfeits by invalid moves, which can beat playing on.
        return -1.0 if details[0]["invalid_move"] else rewards[0]

    def _observation(self) -> str:
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)
