"""The environment of `overlap.py`, whose `reset` sleeps for `$DELAY` seconds, as if it started a sandbox."""

import asyncio
import os


class Environment:
    """A text environment that is slow to reset but needs almost no CPU time."""

    async def reset(self, seed: int, **row: object) -> str:
        await asyncio.sleep(float(os.environ["DELAY"]))
        return f"Count on from {seed % 100}."

    def step(self, reply: str) -> tuple[str, float, bool]:
        return "Go on.", len(reply) / 10, False
