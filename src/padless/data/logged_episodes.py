"""Read an RL run's `samples.jsonl` as SFT data.

An episode's line has the whole dialogue in `messages`. Its `prompt` and `completion` only repeat the first
question and the last reply, so they must not be read as a dialogue of their own. A reply that was cut off is
left out, since it would be trained on with an end-of-turn token that the model never generated.
"""

from padless.chat.dialogue import UnusableRow
from padless.chat.fields import parse_flag, parse_structured
from padless.chat.messages import to_messages
from padless.config import DataConfig
from padless.data.rows import Row
from padless.errors import UserError

NO_COMPLETE_REPLY = "of samples with no whole reply"  # a reason for dropping a row
_SAMPLE_KEYS = frozenset({"step", "index", "truncated", "reward"})
_EPISODE_KEYS = frozenset({"messages", "turns", "end", "tool_calls", "tool_errors"})


def is_logged_sample(row: Row) -> bool:
    return row.keys() >= _SAMPLE_KEYS


def is_logged_episode(row: Row) -> bool:
    return row.keys() >= _EPISODE_KEYS and row["messages"] not in (None, "")


def drop_if_cut_off(row: Row, columns: dict[str, str]) -> None:
    """Raise `UnusableRow` for a logged sample whose truncated `completion` would be trained on."""
    is_trained_on = columns.get("completion") == "completion" and is_logged_sample(row)
    if is_trained_on and parse_flag(row["truncated"]) and row.get("end") != "out_of_turns":
        raise UnusableRow(NO_COMPLETE_REPLY)


def keep_sampled_replies(row: Row, configured: dict[str, str], data: DataConfig) -> None:
    """Edit a logged episode in place so that only the complete replies that the model sampled are trained on.

    Replies that were part of the prompt get a `weight` of 0. `configured` is `data.columns`, normalised.
    """
    if configured.get("prompt") == "messages":
        raise UserError(
            "This row is an episode that a run logged, and messages holds its replies already. "
            f"Remove {data.key('columns.prompt')}."
        )
    if "prompt" in configured or "completion" in configured:
        return
    messages = to_messages(parse_structured(row["messages"], "messages"), "user", "messages")
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        sampled = replies[max(len(replies) - int(float(row["turns"])), 0) :]
    except (TypeError, ValueError, OverflowError):
        raise UserError(
            f"turns must count the episode's replies, not be {str(row['turns'])[:40]!r}."
        ) from None
    for index in replies[: len(replies) - len(sampled)]:
        messages[index]["weight"] = 0
    if row["end"] == "cut_off" or (row["end"] == "out_of_room" and sampled[-1:] == [len(messages) - 1]):
        sampled = sampled[:-1]
    if not sampled:
        raise UnusableRow(NO_COMPLETE_REPLY)
    row["messages"] = messages[: sampled[-1] + 1]
    row.pop("prompt", None)
