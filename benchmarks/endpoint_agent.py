"""The agent of `endpoint.py`, which adds a new message to its history for every call.

It uses aiohttp, since a thousand clients of the `openai` package would take most of the benchmark's time.
"""

import random

import aiohttp
from agent_environment import random_words


async def run(base_url: str, api_key: str, seed: int, calls: int, system: int, message: int) -> float:
    """Make `calls` calls. `system` and `message` are the tokens of the system prompt and of each message."""
    rng, headers = random.Random(seed), {"Authorization": f"Bearer {api_key}"}
    messages = [{"role": "system", "content": random_words(random.Random(0), system)}]
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        for _ in range(calls):
            messages.append({"role": "user", "content": random_words(rng, message)})
            async with session.post(f"{base_url}/chat/completions", json={"messages": messages}) as response:
                response.raise_for_status()
                messages.append((await response.json())["choices"][0]["message"])
    return 1.0
