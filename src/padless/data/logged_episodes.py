"""A run's `samples.jsonl` as data to imitate.

An episode's line has the whole dialogue in `messages`. Its `prompt` and `completion` only repeat the first
question and the last reply, so they must not be read as a dialogue of their own. A reply that was cut off is
left out, since it would be learnt with an end of turn that the model never wrote.
"""

from padless.chat.dialogue import UnusableRow
from padless.chat.fields import parse_flag, parse_structured
from padless.chat.messages import to_messages
from padless.data.rows import Row
from padless.errors import UserError

NO_COMPLETE_REPLY = "of samples with no whole reply"
_SAMPLE_KEYS = frozenset({"step", "index", "truncated", "reward"})
_EPISODE_KEYS = frozenset({"messages", "turns", "end", "tool_calls", "tool_errors"})


def is_logged_sample(row: Row) -> bool:
    return row.keys() >= _SAMPLE_KEYS


def is_logged_episode(row: Row) -> bool:
    return row.keys() >= _EPISODE_KEYS and row["messages"] not in (None, "")


def drop_if_cut_off(row: Row, parts: dict[str, str]) -> None:
    """Of a line whose `completion` is the reply to learn. `parts` has the column of each part."""
    is_learnt = parts.get("completion") == "completion" and is_logged_sample(row)
    if is_learnt and parse_flag(row["truncated"]) and row.get("end") != "out_of_turns":
        raise UnusableRow(NO_COMPLETE_REPLY)


def keep_sampled_replies(row: Row, asked: dict[str, str]) -> None:
    """In place: `messages` up to the last whole reply, with the replies that the prompt had as context.

    `asked` is the user's `data.columns`.
    """
    if asked.get("prompt") == "messages":
        raise UserError(
            "This row is an episode that a run logged, and messages holds its replies already. "
            "Remove data.columns.prompt."
        )
    if "prompt" in asked or "completion" in asked:
        return
    turns = to_messages(parse_structured(row["messages"], "messages"), "user", "messages")
    replies = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
    try:
        sampled = replies[max(len(replies) - int(float(row["turns"])), 0) :]
    except (TypeError, ValueError, OverflowError):
        raise UserError(
            f"turns must count the episode's replies, not be {str(row['turns'])[:40]!r}."
        ) from None
    for number in replies[: len(replies) - len(sampled)]:
        turns[number]["weight"] = 0
    if row["end"] == "cut_off" or (row["end"] == "out_of_room" and sampled[-1:] == [len(turns) - 1]):
        sampled = sampled[:-1]
    if not sampled:
        raise UnusableRow(NO_COMPLETE_REPLY)
    row["messages"] = turns[: sampled[-1] + 1]
    row.pop("prompt", None)
