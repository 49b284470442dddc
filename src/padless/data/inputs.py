"""The `input` column, which goes below the prompt unless the prompts were made from it."""

from padless.batch import Messages
from padless.data.columns import Columns
from padless.data.messages import as_input
from padless.data.rows import Row, Unusable, ignoring
from padless.errors import UserError

SHORT_INPUT = 16  # characters; a shorter one may be in a prompt by chance


class Inputs:
    """The first row with an input settles which it is, so that all rows of a source are read alike."""

    def __init__(self, columns: Columns, strict: bool) -> None:
        self.columns = columns
        self.strict = strict
        self.are_in_prompts: bool | None = None

    def add(self, prompt: Messages, row: Row, key: str, written: Messages | None = None) -> None:
        """`written` is the prompt's own column, where `prompt` is the common start of whole dialogues."""
        if not (text := (below := as_input(row[key], key)).strip()):
            return
        last = next((turn for turn in reversed(prompt) if turn["role"] == "user"), None)
        if last is None:
            raise Unusable("with no prompt")
        if written is not None and text in _beyond(prompt if len(text) >= SHORT_INPUT else [last], written):
            return
        if self.columns.always_adds_input or not self._is_in(last["content"], text, key):
            last["content"] += f"\n\n{below}"

    def _is_in(self, prompt: str, text: str, key: str) -> bool:
        set_apart = f"\n{text}\n" in f"\n{prompt}\n" or prompt.rstrip().endswith(f": {text}")
        if self.are_in_prompts is None:
            self.are_in_prompts = set_apart or (len(text) >= SHORT_INPUT and text in prompt)
        if self.are_in_prompts and self.strict and not set_apart:
            raise UserError(
                f"The first prompt with an {key} quotes it, but it is not clear that all do. Put {key} below "
                f"every prompt with data.columns.input={key}, or leave it out with "
                f"{ignoring(self.columns.ignored, key)}."
            )
        return self.are_in_prompts


def _beyond(turns: Messages, written: Messages) -> str:
    """The text that the turns have besides the prompt as written."""
    text = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
    for turn in written:
        text = text.replace(turn["content"].strip(), "", 1)
    return text
