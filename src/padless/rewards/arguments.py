"""What a user's function is called with: padless's arguments, TRL's or verl's."""

import pickle
import re
from inspect import Parameter
from typing import Any

from padless.batch import Completion, Example, Messages, merge_turns
from padless.envs.context import RunContext, missing_column_error
from padless.errors import UserError
from padless.worker.protocol import CallArguments, InstanceHandle, Parameters

LOGGERS = {"log_extra": None, "log_metric": None}  # the worker puts in the functions
SHARED = ("trainer_state", *LOGGERS)  # one for a whole call
GENERATED = ("completion", "completions", "completion_ids", "truncated")
OURS = ("prompt", "prompts", *GENERATED, *SHARED)
INSTANCES = ("environment", "environments")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
# Words in a parameter's name that say it expects something else than its position gives.
_ANSWER = "answer|truth|gt|gold|label|target|ref|reference|expected"
_COMPLETION = "completion|response|output|reply|replies|generation|generated|pred|predict|prediction|solution"
MISPLACED = {"prompt": f"{_COMPLETION}|{_ANSWER}", "completion": _ANSWER}


class ArgumentBuilder:
    """Padless's own: the prompt as the data has it, the completion as text, and the row's columns."""

    UNASKED: tuple[str, ...] = ("messages", "environment")  # what `**row` gets of an episode

    def __init__(self, label: str, parameters: Parameters, batched: bool, context: RunContext) -> None:
        self.label, self.batched, self.context = label, batched, context
        self.episode = [name for name in context.episode_arguments if batched or name != "environments"]
        self.prompt_columns = [name for name in context.prompt_columns if name not in OURS]
        kinds = {name: kind for name, kind, _ in parameters}
        self.takes_all = Parameter.VAR_KEYWORD in kinds.values()
        self.required = {
            name: required
            for name, kind, required in parameters
            if kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        }
        self.positional = [name for name, kind in kinds.items() if kind == Parameter.POSITIONAL_ONLY]
        self.renamed: dict[str, str] = {}  # parameter -> what it gets for its position
        self._read(kinds)
        if not self.takes_all and not self._sees_completion():
            raise UserError(f"{label} has nothing to score: call an argument `{self._own_names()[1]}`.")

    @property
    def takes_instances(self) -> bool:
        return any(self._takes_of_episode(name) for name in self.episode if name in INSTANCES)

    def check(self, example: Example) -> None:
        for name in self.episode:
            if name in self.required and name in example.row:
                raise UserError(
                    f"In {self.label}, `{name}` could be the episode's, or the column of that name. "
                    "Rename the column."
                )
        remedy = f"Name the arguments: {', '.join(self._own_names())}, then any columns."
        for name, plural in self.renamed.items():
            meaning = plural.removesuffix("s")
            if name in example.row or (name in self.prompt_columns and meaning != "prompt"):
                raise UserError(
                    f"In {self.label}, `{name}` could be the {meaning}, by its position, "
                    f"or the column of that name. {remedy}"
                )
        for name, plural in self.renamed.items():
            meaning = plural.removesuffix("s")
            if re.search(rf"(?:^|_)(?:{MISPLACED[meaning]})s?(?:_|$)", name.lower()):
                raise UserError(
                    f"In {self.label}, `{name}` would get the {meaning}, by its position. {remedy}"
                )
        offered = self._offered(example) | set(self.episode)
        for name, required in self.required.items():
            if required and name not in offered:
                raise missing_column_error(self.label, name, example, own=(*self._own_names(), *self.episode))

    def of(self, completions: list[Completion], steps_done: int) -> CallArguments:
        # Copies, so that a function that edits one completion's arguments does not edit another's.
        rows = [pickle.loads(pickle.dumps(self._values(each) | self._episode(each))) for each in completions]
        names = dict.fromkeys(name for row in rows for name in row)
        given = {name: [row.get(name) for row in rows] for name in names} if self.batched else rows[0]
        given |= {"trainer_state": self.context.trainer_state(steps_done), **LOGGERS}
        arguments = {
            name: value for name, value in given.items() if self._takes(name) or self._takes_of_episode(name)
        }
        arguments |= {name: given[meaning] for name, meaning in self.renamed.items()}
        # One that asks for its instance may use what is bound to the instance's thread.
        asks = not self.batched and "environment" in self.episode and "environment" in self.required
        positional = [name for name in self.positional if name in arguments]
        return CallArguments(arguments, positional, completions[0].environment if asks else None)

    def _takes_of_episode(self, name: str) -> bool:
        by_default = self.takes_all and name in self.UNASKED
        return name in self.episode and (name in self.required or by_default)

    def _episode(self, completion: Completion) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name in filter(self._takes_of_episode, self.episode):
            if name in completion.example.row:
                continue  # `**row` keeps a column of that name
            if name == "messages":
                values[name] = completion.messages
            elif name == "turn_ids":
                values[name] = [(prompt.tolist(), list(ids)) for prompt, ids in completion.turns]
            else:
                values[name] = (
                    None if completion.environment is None else InstanceHandle(completion.environment)
                )
        return values

    def _read(self, kinds: dict[str, Any]) -> None:
        """The first two go by position where nothing says otherwise: `(p, c)`, `(prompt, text)`."""
        usual = list(self._own_names())
        first = [name for name, kind in kinds.items() if kind <= Parameter.POSITIONAL_OR_KEYWORD][:2]
        # A bare `*args` gets nothing: it may be a decorator's, which hides the order of the names behind it.
        if Parameter.VAR_POSITIONAL in kinds.values() and first == usual[:1]:
            first = usual
            self.required |= dict.fromkeys(usual, True)
        if len(first) < 2:
            return
        unknown = {
            name: meaning
            for name, meaning in zip(first, usual)
            if name not in (*OURS, *self.episode)
            and not {meaning, meaning.removesuffix("s")} & self.required.keys()
        }
        if len(unknown) == 2 or first[0] == usual[0] or first[0].startswith("_"):
            self.renamed = unknown
        if [self.renamed.get(name, name) for name in first] == usual:
            self.positional = list(dict.fromkeys(first + self.positional))

    def _sees_completion(self) -> bool:
        return any(name in (*GENERATED, *self.episode) for name in (*self.required, *self.renamed.values()))

    def _own_names(self) -> tuple[str, ...]:
        return ("prompts", "completions") if self.batched else ("prompt", "completion")

    def _offered(self, example: Example) -> set[str]:
        offered = {*example.row, *self.prompt_columns, *OURS, *self.renamed}
        return offered - (set() if self.batched else {"prompts", "completions"})

    def _takes(self, name: str) -> bool:
        if name in self.required:
            return True
        # `**row` gets the prompt and the completion once, under their usual names, and nothing of TRL's.
        if name in ("prompt", "prompts", "completion", "completions"):
            taken = name in self.renamed.values() or name.removesuffix("s") in self.required
            return self.takes_all and name in self._own_names() and not taken
        return self.takes_all and name not in SHARED

    def _values(self, completion: Completion) -> dict[str, Any]:
        self.check(completion.example)
        return {
            **dict.fromkeys(self.prompt_columns, completion.example.prompt),
            **completion.example.row,
            **dict.fromkeys(("prompt", "prompts"), completion.example.prompt),
            **dict.fromkeys(("completion", "completions"), completion.text),
            "completion_ids": completion.ids,
            "truncated": completion.truncated,
        }

    def _bare_text(self, completion: Completion) -> str:
        """TRL and verl leave out special tokens."""
        chat = self.context.chat
        return chat.tokenizer.decode(completion.ids, skip_special_tokens=True) if chat else completion.text


class TrlArgumentBuilder(ArgumentBuilder):
    """As in `GRPOTrainer._calculate_rewards`. A column that only some rows have is None in the others."""

    UNASKED = ("environments",)

    def _read(self, kinds: dict[str, Any]) -> None:
        """All go by name."""

    def _offered(self, example: Example) -> set[str]:
        offered = super()._offered(example) | set(self.context.columns)
        return offered if "data_completion" in offered else offered - {"completion"}

    def _takes(self, name: str) -> bool:
        return name in self.required or (self.takes_all and name not in ("prompt", "completion", "truncated"))

    def _values(self, completion: Completion) -> dict[str, Any]:
        example = completion.example
        self.check(example)
        prompt, ids = example.prompt, completion.ids
        replies: str | Messages
        if self.episode and (messages := completion.messages) is not None:
            prompt, replies = messages[: completion.prompt_messages], completion.after_prompt
            ids = _ids_after_prompt(completion)
        else:
            replies = self._bare_text(completion) if isinstance(prompt, str) else [self._message(completion)]
        return {
            **dict.fromkeys(self.context.columns),
            **dict.fromkeys(self.prompt_columns, example.prompt),
            **example.row,
            "completion": example.row.get("data_completion"),  # beside `completions`, it is the column
            **dict.fromkeys(("prompt", "prompts"), prompt),
            "completions": replies,
            "completion_ids": ids,
            "truncated": completion.truncated,
        }

    def _message(self, completion: Completion) -> dict[str, Any]:
        """With `reasoning_content` and `tool_calls` apart, where the tokenizer knows how to find them."""
        tokenizer: Any = self.context.chat and self.context.chat.tokenizer
        if getattr(tokenizer, "response_template", None) is not None:
            prefix = completion.example.sequences[0].tokens.tolist()
            try:
                message = tokenizer.parse_response(completion.ids, prefix=prefix)
                if message is not None:
                    content = message.get("content") or ""
                    return message | {"content": content.removesuffix(tokenizer.eos_token or "")}
            except (ValueError, TypeError):
                pass  # a call that is malformed or cut off stays text
        return {"role": "assistant", "content": self._bare_text(completion)}


class VerlArgumentBuilder(ArgumentBuilder):
    """verl's four, or their plurals in a batch. Other parameters keep their defaults, as they do there."""

    UNASKED = ()

    def _read(self, kinds: dict[str, Any]) -> None:
        self.names = tuple(name + "s" * self.batched for name in VERL)

    def _sees_completion(self) -> bool:
        return self.names[1] in self.required

    def _own_names(self) -> tuple[str, ...]:
        return self.names

    def _offered(self, example: Example) -> set[str]:
        return {*example.row, *self.prompt_columns, *self.names, *SHARED, "completion_ids", "truncated"}

    def check(self, example: Example) -> None:
        super().check(example)
        if self.names[2] in self.required and not _ground_truths(example.row):
            raise missing_column_error(self.label, "answer", example)

    def _takes(self, name: str) -> bool:
        if name in self.names:
            return self.takes_all or name in self.required
        return self.required.get(name, False)

    def _values(self, completion: Completion) -> dict[str, Any]:
        row = completion.example.row
        truth = next(iter(_ground_truths(row)), None)
        four = (row.get("data_source"), self._bare_text(completion), truth, row.get("extra_info") or {})
        return super()._values(completion) | dict(zip(self.names, four))


def select_argument_builder(
    name: str, label: str, parameters: Parameters, listed: bool, context: RunContext
) -> ArgumentBuilder:
    """A function's name and its parameters' names say whose convention it follows."""
    names = {name for name, *_ in parameters}
    if names & {"solution_str", "solution_strs"} or (name == "compute_score" and not names & set(GENERATED)):
        return VerlArgumentBuilder(label, parameters, "solution_strs" in names, context)
    if name == "reward_batch":
        return ArgumentBuilder(label, parameters, True, context)
    instances = names & set(INSTANCES) & set(context.episode_arguments)
    is_single = (name == "reward" or "environment" in instances) and "prompts" not in names
    if (
        "completions" not in names
        and "environments" not in instances
        and ("completion" in names or is_single)
    ):
        return ArgumentBuilder(label, parameters, False, context)
    if not listed:
        raise UserError(
            f"{label} scores one completion, but takes a batch's arguments. Name it reward_batch to get "
            f"lists of text, or set reward.functions=[{name}] to have it called as TRL would."
        )
    return TrlArgumentBuilder(label, parameters, True, context)


def _ids_after_prompt(completion: Completion) -> list[int]:
    """The replies, and each observation but where the template rewrote the history before it."""
    sequences = merge_turns(completion.turns)
    return [token for each in sequences for token in each.tokens[each.prompt_length :].tolist()]


def _ground_truths(row: dict[str, Any]) -> list[Any]:
    """verl's own place for it comes first."""
    places = ((row.get("reward_model"), "ground_truth"), (row, "ground_truth"), (row, "answer"))
    found = [holder[key] for holder, key in places if isinstance(holder, dict) and key in holder]
    return found or [None] * isinstance(row.get("reward_model"), dict)  # Parquet's null fields are left out
