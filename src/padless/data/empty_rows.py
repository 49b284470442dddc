"""`data=env`: rows with nothing in them, for an environment that makes its own tasks."""

from pathlib import Path

from padless.batch import Kind
from padless.config import DataConfig
from padless.data.cache import cached
from padless.data.chat import Chat
from padless.data.store import Examples, Writer
from padless.data.turns import one_turn
from padless.errors import UserError

HELD_OUT_ROWS = 32


def empty_rows(count: int, data: DataConfig, chat: Chat, kind: Kind) -> Examples:
    if kind != "prompts":
        raise UserError(
            "data=env has no replies to learn from. Use it with GRPO or PPO, or choose other data."
        )
    prompt = one_turn("system", data.system_prompt) if data.system_prompt else []
    prompt += one_turn("user", "")

    def build(folder: Path) -> None:
        # A sequence needs a token, and with no chat template there may be none.
        ids = chat.encode([chat.render(chat.markers.swap(prompt), None, True)])[0] or [chat.pad_id]
        writer = Writer(folder)
        for _ in range(count):
            writer.add([[ids]], len(ids), ("", {}), {"prompt": prompt})
        writer.finish(rows=count, notes=[], columns={}, row_columns=[], dropped=[])

    return Examples(cached(["env", count, chat.digest, prompt], build))
