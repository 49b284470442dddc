"""TextArena's "Guess The Number" as a text environment. It needs `pip install textarena`.

    python recipes/grpo.py env=text env.path=examples/textarena_game.py

Another game for one player needs only its name and settings here. A game pays only when it ends, so give it
no more turns than `env.max_turns`.
"""

from typing import Any

import textarena

GAME = "GuessTheNumber-v0-raw"  # raw: each message once, since the dialogue holds the history
SETTINGS = {"max_turns": 10}  # the default of env.max_turns


class Environment:
    def reset(self, seed: int, **row: Any) -> str:
        self.game = textarena.make(GAME, **SETTINGS)
        self.game.reset(num_players=1, seed=seed)
        return self._observation()

    def step(self, reply: str) -> tuple[str, float, bool]:
        done, _ = self.game.step(reply)
        return self._observation(), self._reward() if done else 0.0, done

    def _reward(self) -> float:
        rewards, details = self.game.close()
        # TextArena pays a player who forfeits by invalid moves for the progress so far, which beats playing.
        return -1.0 if details[0]["invalid_move"] else rewards[0]

    def _observation(self) -> str:
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)
