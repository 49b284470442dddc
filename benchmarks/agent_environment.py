"""The environment of `versus_trl.py`'s agent case. TRL and padless both run this class."""

import random
import zlib

# Each is one token, after a space, in the usual vocabularies.
WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work night point home water room "
    "mother area money story fact month lot right study book eye job word business issue side kind head "
    "house service friend father power hour game line end member law car city name team minute idea body"
).split()
RESULT_TOKENS = 32, 96  # the fewest and the most


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(WORDS, k=count))


class Environment:
    def reset(self, **row: object) -> None:
        self.queries: list[str] = []

    def search(self, query: str) -> str:
        """Find the passage that suits a query best.

        Args:
            query: A few words to look for.
        """
        self.queries.append(query)
        draw = random.Random(query)
        return words(draw, draw.randint(*RESULT_TOKENS))

    def get_reward(self) -> float:
        """Differs inside a group, so that padless wins nothing by skipping groups."""
        return zlib.crc32(" ".join(self.queries).encode()) / 2**32
