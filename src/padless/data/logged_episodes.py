"""A run's `samples.jsonl` as data to imitate.

An episode's line has the whole dialogue in `messages`. Its `prompt` and `completion` only repeat the first
question and the last reply, so they must not be read as a dialogue of their own. A reply that was cut off is
left out, since it would be learnt with an end of turn that the model never wrote.
"""

from padless.data.literals import as_flag, from_json
from padless.data.messages import as_messages
from padless.data.rows import Row, Unusable
from padless.errors import UserError

NO_WHOLE_REPLY = "of samples with no whole reply"
_OF_A_SAMPLE = frozenset({"step", "index", "truncated", "reward"})
_OF_AN_EPISODE = frozenset({"messages", "turns", "end", "tool_calls", "tool_errors"})


def is_logged_sample(row: Row) -> bool:
    return row.keys() >= _OF_A_SAMPLE


def is_logged_episode(row: Row) -> bool:
    return row.keys() >= _OF_AN_EPISODE and row["messages"] not in (None, "")


def drop_if_cut_off(row: Row, parts: dict[str, str]) -> None:
    """Of a line whose `completion` is the reply to learn. `parts` has the column of each part."""
    is_learnt = parts.get("completion") == "completion" and is_logged_sample(row)
    if is_learnt and as_flag(row["truncated"]) and row.get("end") != "out_of_turns":
        raise Unusable(NO_WHOLE_REPLY)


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
    turns = as_messages(from_json(row["messages"], "messages"), "user", "messages")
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
        raise Unusable(NO_WHOLE_REPLY)
    row["messages"] = turns[: sampled[-1] + 1]
    row.pop("prompt", None)
