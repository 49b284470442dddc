"""An agent that is a plain loop on the `openai` package. It plays the game of `env=drawers`.

padless grpo env=agent env.path=examples/openai_agent.py data=drawers
"""

import re

from openai import AsyncOpenAI


async def run(base_url, api_key, model, prompt, drawers, answer):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = []

        async def ask(question):
            """Return the words of the model's reply, or none if the reply was cut off."""
            messages.append({"role": "user", "content": question})
            [choice] = (await client.chat.completions.create(model=model, messages=messages)).choices
            messages.append(choice.message)
            words = re.findall(r"\w+", choice.message.content.casefold())
            return words if choice.finish_reason == "stop" else []

        named = drawers.keys() & await ask(prompt)
        if len(named) != 1:
            return 0.0
        [colour] = named
        paper, text = drawers[colour]["paper"], drawers[colour]["text"]
        found = f'The {colour} drawer holds the {paper}. It says: "{text}"'
        words = await ask(f"{found}\n\nWhich city does it mention? Answer with one word.")

    cities = {drawer["city"].casefold() for drawer in drawers.values()}
    return 1 / len(words) if cities & set(words) == {answer.casefold()} else 0.0
