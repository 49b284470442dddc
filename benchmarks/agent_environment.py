"""The search environment of the `agent` case in `versus_trl.py`. TRL and padless both run this class."""

import random
import zlib

# After a space, each of these words is one token in the usual vocabularies.
WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work night point home water room "
    "mother area money story fact month lot right study book eye job word business issue side kind head "
    "house service friend father power hour game line end member law car city name team minute idea body"
).split()
RESULT_TOKENS = 32, 96  # the minimum and maximum length of a search result


def random_words(rng: random.Random, count: int) -> str:
    """Return a text of `count` random words, which is `count` tokens long."""
    return " ".join(rng.choices(WORDS, k=count))


class Environment:
    """An environment with one tool, `search`, that returns random words seeded by the query."""

    def reset(self, **row: object) -> None:
        self.queries: list[str] = []

    def search(self, query: str) -> str:
        """Find the passage that suits a query best.

        Args:
            query: A few words to look for.
        """
        self.queries.append(query)
        rng = random.Random(query)
        return random_words(rng, rng.randint(*RESULT_TOKENS))

    def get_reward(self) -> float:
        """Return a hash of the queries. It varies within a group, so padless can skip no group."""
        return zlib.crc32(" ".join(self.queries).encode()) / 2**32
