"""Plays the echo environment that `openenv init echo` creates, on its server. It needs `pip install openenv`.

    uvicorn echo.server.app:app --port 8766
    padless grpo env=agent env.path=examples/openenv_agent.py env.concurrency=1

`env.concurrency` must not exceed the server's `max_concurrent_envs`, which is 1 by default. For another
environment, change the fields of the observation and the action.
"""

from openai import AsyncOpenAI
from openenv.core import GenericEnvClient

SERVER_URL = "http://127.0.0.1:8766"
MAX_STEPS = 3


async def run(base_url, api_key, model, seed):
    async with GenericEnvClient(SERVER_URL) as env, AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        result, messages, reward = await env.reset(seed=seed), [], 0.0
        for _ in range(MAX_STEPS):
            messages.append({"role": "user", "content": result.observation["echoed_message"]})
            completion = await client.chat.completions.create(model=model, messages=messages)
            messages.append(completion.choices[0].message)
            result = await env.step({"message": messages[-1].content})
            reward += result.reward or 0.0
            if result.done:
                break
    return reward
