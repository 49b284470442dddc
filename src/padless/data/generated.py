"""The rows that `padless generate` writes, and how SFT reads them back.

A row's `messages`, `tools` and `chat_template_kwargs` hold everything that the model was shown. Its
`prompt_digest` is a hash of the first prompt's token ids, which SFT must reproduce.
"""

import hashlib
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from padless.batch import Episode, Example, last_conversation
from padless.chat.fields import (
    format_ignore_override,
    is_null,
    normalise_name,
    parse_flag,
    parse_list,
    parse_structured,
    to_plain_floats,
    to_text,
)
from padless.chat.loss_mask import LossMaskSplitter, TextSpans
from padless.chat.messages import Dialogue, MarkFn, UnusableRow, is_blank, one_turn, to_messages
from padless.chat.tokenizer import ChatTokenizer
from padless.chat.transcript import PromptEncoder, restore_dialogue
from padless.config import DataConfig
from padless.data.columns import NO_COMPLETE_REPLY, PROMPT_DIGEST, keep_sampled_replies
from padless.data.examples import Examples, short_digest
from padless.data.rows import Row
from padless.errors import UserError
from padless.images.identity import has_images

# The columns that `padless generate` adds, in the order in which it writes them.
ADDED_COLUMNS = (
    *("source", "index", "sample", "prompt", "completion", "reward", "parts", "extra", "truncated", "end"),
    *("turns", "tool_calls", "tool_errors", "messages", "tools", "chat_template_kwargs", "chat_template"),
    *("prefill", "preformatted", "ends_in_call", PROMPT_DIGEST),
)


def digest_prompt(ids: Any) -> str:
    ids = np.asarray(ids, "<i8")
    data = ids if has_images(ids) else ids.astype("<i4")  # as in the files that earlier releases wrote
    return hashlib.blake2b(data.tobytes(), digest_size=8).hexdigest()


def build_generated_row(
    sample: Row, episode: Episode, example: Example, dataset: Examples, data: DataConfig, chat: ChatTokenizer
) -> Row:
    """Return a sample's line of the output file. `sample` is what a run logs in `samples.jsonl`."""
    calls, last = sample.get("calls"), episode.sequences[-1]
    # An agent writes its own prompts, and `messages` is its last conversation.
    dialogue = Dialogue([], []) if calls else restore_dialogue(example)
    prompts = [sequence.tokens[: span.start] for sequence in episode.sequences for span in sequence.spans]
    added = {"end": episode.end, "turns": 1} | sample
    added["prompt"] = example.prompt or sample["prompt"]  # a column's images stay in their column
    added[PROMPT_DIGEST] = digest_prompt(prompts[last_conversation(calls)[0] if calls else 0])
    prefill = dialogue.prompt[-1]["content"] if dialogue.continues else ""
    optional = {
        "tools": sample.get("tools") or dialogue.tools,
        "chat_template_kwargs": data.template_kwargs | dialogue.template_kwargs,
        "chat_template": data.chat_template != "auto" and data.chat_template,
        "prefill": prefill,
        "preformatted": dialogue.raw,
    }
    if "messages" not in sample:  # a single completion
        *history, reply = dialogue.prompt + ([] if dialogue.continues else one_turn("assistant", ""))
        added["messages"] = [*history, reply | {"content": prefill + sample["completion"]}]
        optional["ends_in_call"] = chat.end_of_turn != chat.end_of_call == chat.decode(last.tokens[-1:])
    added |= {name: value for name, value in optional.items() if value}
    names = (*ADDED_COLUMNS, "calls") if calls else ADDED_COLUMNS
    row = {name: added[name] for name in names if name in added}

    columns = dataset.metadata["columns"]
    prompt_column = columns.get("prompt") or columns.get("messages") or columns.get("text") or "prompt"
    own = {prompt_column: example.prompt} if normalise_name(prompt_column) not in ADDED_COLUMNS else {}
    own |= {name: example.row.get(name) for name in dataset.metadata["row_columns"]}
    for name, value in own.items():
        if normalise_name(name) in names:
            while name in own or name in row:
                name = f"data_{name}"
        row[name] = value
    return row


def is_generated(row: Row) -> bool:
    return not is_null(row.get(PROMPT_DIGEST)) and row.keys() >= {"messages", "turns", "end"}


class GeneratedRowReader:
    """Reads the rows of `padless generate` for SFT. The dataset's original columns play no part."""

    def __init__(self, data: DataConfig, chat: ChatTokenizer, splitter: LossMaskSplitter) -> None:
        self._data, self._chat, self._splitter = data, chat, splitter
        self._checks_prompts = PROMPT_DIGEST not in map(normalise_name, data.ignore_columns)
        self._prompt_settings = [f"columns.{name}" for name, value in asdict(data.columns).items() if value]
        self._prompt_settings += ["prompt_template"] if data.prompt_template is not None else []

    def read(self, row: Row, mark: MarkFn) -> tuple[Dialogue, list[TextSpans]]:
        """Return the row's dialogue and its training sequences, or raise `UnusableRow`."""
        dialogue = self._read_dialogue(row, mark)
        try:
            return dialogue, self._split(dialogue, row)
        except UserError as error:  # another template may reject the row before its ids can be compared
            if self._checks_prompts and (advice := self._advise_template(row)):
                raise UserError(f"{error}\n{advice}") from error
            raise

    def _split(self, dialogue: Dialogue, row: Row) -> list[TextSpans]:
        is_episode = not is_null(row.get("tool_calls"))
        if is_episode and self._checks_prompts:
            # An episode keeps a tag such as `</tool_response>` in a tool's result as text, and SFT would not.
            observations = [message for message in dialogue.replies[0] if message["role"] != "assistant"]
            if self._encoder.escape_all(observations) != self._encoder.escape_turn_tokens(observations):
                raise UnusableRow("in which the environment wrote one of the chat template's own tags")
        if is_episode or not self._checks_prompts:
            return self._splitter.split(dialogue)
        # A completion is already in this template's format. Rendering it again could trim it, or reject it.
        ((prompt,),) = self._splitter.split(replace(dialogue, replies=[]))
        end = self._chat.end_of_call if parse_flag(row.get("ends_in_call")) else self._chat.end_of_turn
        return [[prompt, dialogue.replies[0][0]["content"] + end]]

    def why_other_prompt(self, row: Row, ids: list[int]) -> str | None:
        """Return an error message unless `ids`, the first prompt's tokens, are those that the model saw."""
        if not self._checks_prompts or digest_prompt(ids) == row[PROMPT_DIGEST]:
            return None
        cause = self._advise_template(row) or (
            "Use that command's tokenizer, chat template, data.template_kwargs, data.image_kwargs and "
            "data.system_prompt, and leave `messages` unedited. A value from `${oc.env:...}` is not in the "
            "file, so give it again."
        )
        ignore = format_ignore_override(self._data, PROMPT_DIGEST)
        return (
            f"This prompt's tokens differ from those that `padless generate` showed the model. {cause} "
            f"To train anyway, as when teaching another model, set {ignore}."
        )

    def _advise_template(self, row: Row) -> str | None:
        template = to_text(row.get("chat_template"), "chat_template") or "auto"
        if template == self._data.chat_template:
            return None
        return f"The file was generated with data.chat_template={template}, so give that here too."

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._chat)

    def _read_dialogue(self, row: Row, mark: MarkFn) -> Dialogue:
        data = self._data
        if self._prompt_settings:
            raise UserError(
                "`padless generate` wrote this row, so its `messages` are the finished dialogue. Remove "
                f"{' and '.join(map(data.key, self._prompt_settings))}."
            )
        dialogue_columns: Row = {
            name: row[name] for name in ("messages", "turns", "end", "calls") if name in row
        }
        keep_sampled_replies(dialogue_columns, {}, data)
        messages = to_messages(dialogue_columns["messages"], "user", "messages", mark)
        start = next(n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0)
        prompt = [{key: value for key, value in m.items() if key != "weight"} for m in messages[:start]]
        reply = messages[start:]
        if prefill := to_text(row.get("prefill"), "prefill"):
            prompt.append(reply[0] | {"content": prefill})
            reply[0] = reply[0] | {"content": reply[0]["content"].removeprefix(prefill)}
        if not prompt:
            raise UnusableRow("with no prompt")
        if is_blank(reply):
            raise UnusableRow(NO_COMPLETE_REPLY)

        # All samples of a prompt have one digest, so that data.eval_fraction keeps them on one side.
        digest, raw = short_digest(repr(prompt)), bool(parse_flag(row.get("preformatted")))
        if data.system_prompt and prompt[0]["role"] != "system" and not raw:
            prompt = one_turn("system", data.system_prompt) + prompt
        tools = parse_list(row.get("tools"), "tools") or None
        kwargs = to_plain_floats(parse_structured(row.get("chat_template_kwargs"), "chat_template_kwargs"))
        return Dialogue(prompt, [reply], prompt, tools, raw, kwargs or {}, bool(prefill), digest)
