"""Two agents of the OpenAI Agents SDK, with a hand-off and an MCP tool. It needs `pip install openai-agents`.

Start `mcp_server.py`, and train a model that can call tools:

    padless grpo model.name_or_path=Qwen/Qwen3-0.6B env=agent env.path=examples/agents_sdk.py
"""

import random

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIChatCompletionsModel, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI

MCP_URL = "http://127.0.0.1:8765/mcp"


async def run(base_url, api_key, model, seed):
    a, b = random.Random(seed).sample(range(2, 100), 2)
    async with (
        MCPServerStreamableHttp({"url": MCP_URL}, client_session_timeout_seconds=60) as calculator,
        AsyncOpenAI(base_url=base_url, api_key=api_key) as client,
    ):
        maths = Agent("maths", instructions="Use the tool. Answer with a number.", mcp_servers=[calculator])
        triage = Agent("triage", instructions="Hand arithmetic over to maths.", handoffs=[maths])
        # This gives every agent the model in training. Tracing would upload each episode to OpenAI.
        config = RunConfig(model=OpenAIChatCompletionsModel(model, client), tracing_disabled=True)
        try:
            result = await Runner.run(triage, f"What is {a} times {b}?", run_config=config)
        except (MaxTurnsExceeded, ModelBehaviorError):  # the model's fault, such as a tool that it made up
            return 0.0
    return {"score": result.final_output.strip() == str(a * b), "handed_off": result.last_agent is maths}
