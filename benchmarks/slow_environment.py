"""An environment that takes `DELAY` seconds to set up, as a sandbox does, and needs no CPU for it."""

import asyncio
import os


class Environment:
    async def reset(self, seed: int, **row: object) -> str:
        await asyncio.sleep(float(os.environ["DELAY"]))
        return f"Count on from {seed % 100}."

    def step(self, reply: str) -> tuple[str, float, bool]:
        return "Go on.", len(reply) / 10, False
