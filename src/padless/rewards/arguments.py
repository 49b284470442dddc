"""Builds the arguments for a user's reward function, in padless's, TRL's or verl's calling convention."""

import pickle
import re
from dataclasses import replace
from inspect import Parameter
from typing import Any

from padless.batch import Completion, Example, Messages, Tokens, merge_turns
from padless.chat.transcript import prompt_with_images
from padless.config import RewardConfig
from padless.envs.run_context import RunContext
from padless.errors import UserError
from padless.images.identity import has_images, to_placeholders, with_tags
from padless.worker.protocol import CallArguments, InstanceHandle, Parameters

LOGGER_ARGUMENTS = ("log_extra", "log_metric")  # sent as None; the worker fills in the functions
PER_CALL_ARGUMENTS = ("trainer_state", *LOGGER_ARGUMENTS)  # never a list, even for a batch
COMPLETION_ARGUMENTS = ("completion", "completions", "completion_ids", "truncated")
BUILT_IN_ARGUMENTS = ("prompt", "prompts", *COMPLETION_ARGUMENTS, *PER_CALL_ARGUMENTS)
INSTANCE_ARGUMENTS = ("environment", "environments")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

_ANSWER_WORDS = "answer|truth|gt|gold|label|target|ref|reference|expected"
_COMPLETION_WORDS = (
    "completion|response|output|reply|replies|generation|generated|pred|predict|prediction|solution"
)
# A parameter that gets the prompt or the completion by position is rejected if its name has one of these
# words, which suggest that it expects something else.
_CONTRADICTING_WORDS = {"prompt": f"{_COMPLETION_WORDS}|{_ANSWER_WORDS}", "completion": _ANSWER_WORDS}


class ArgumentBuilder:
    """Builds a reward function's arguments in padless's convention: prompt, completion text and columns.

    Arguments are matched to parameters by name. A `batched` function gets a list for each. `label` names the
    function in error messages. The subclasses implement TRL's and verl's conventions.
    """

    # The multi-turn arguments that `**kwargs` receives. Others, such as `turn_ids`, must be named parameters.
    IMPLICIT_EPISODE_ARGUMENTS: tuple[str, ...] = ("messages", "environment")

    def __init__(self, label: str, parameters: Parameters, batched: bool, context: RunContext) -> None:
        self.label = label
        self.batched = batched
        self.context = context
        # The function's named parameters, and whether each is required.
        self.parameters = {
            name: required
            for name, kind, required in parameters
            if kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        }
        kinds = {name: kind for name, kind, _ in parameters}
        self._has_kwargs = Parameter.VAR_KEYWORD in kinds.values()
        self._positional = [name for name, kind in kinds.items() if kind == Parameter.POSITIONAL_ONLY]
        self._aliases: dict[str, str] = {}  # for parameters that are bound by position, as {"p": "prompt"}
        available = context.episode_arguments
        self._episode_names = [name for name in available if batched or name != "environments"]
        self._prompt_columns = [name for name in context.prompt_columns if name not in BUILT_IN_ARGUMENTS]

        self._bind_by_position(kinds)
        if not self._has_kwargs and not self._takes_completion():
            raise UserError(
                f"{label} has nothing to score, because none of its parameters gets the completion. "
                f"Name one of them `{self._standard_names()[1]}`."
            )

    @property
    def takes_instances(self) -> bool:
        """Whether the reward function takes the episode's environment object, as `environment(s)`."""
        return any(map(self._takes_episode_argument, INSTANCE_ARGUMENTS))

    def check(self, example: Example) -> None:
        """Raise a `UserError` if a parameter is ambiguous, or requires a column that the example lacks."""
        for name in self._episode_names:
            if name in self.parameters and name in example.row:
                raise UserError(
                    f"In {self.label}, the parameter `{name}` could be the episode's {name}, or the "
                    "dataset's column of that name. Rename the column."
                )
        self._check_aliases(example)
        available = self._available_names(example) | set(self._episode_names)
        for name, required in self.parameters.items():
            if required and name not in available:
                others = (*self._standard_names(), *self._episode_names)
                raise self.context.missing_column_error(self.label, name, example, others)

    def build(self, completions: list[Completion], steps_done: int) -> CallArguments:
        """Return the arguments for one call. Unless the function is batched, pass exactly one completion."""
        if may_have_images := bool(self.context.images.store):
            completions = list(map(self._with_image_handles, completions))
        # Deep copies, so that a function which edits one completion's arguments does not change another's.
        rows = [
            pickle.loads(pickle.dumps(self._values(completion) | self._episode_values(completion)))
            for completion in completions
        ]
        values: dict[str, Any]
        if self.batched:
            names = dict.fromkeys(name for row in rows for name in row)
            values = {name: [row.get(name) for row in rows] for name in names}
        else:
            values = rows[0]
        values |= {"trainer_state": self.context.trainer_state(steps_done), **dict.fromkeys(LOGGER_ARGUMENTS)}

        taken = [name for name in values if self._takes(name) or self._takes_episode_argument(name)]
        arguments = {name: values[name] for name in taken}
        arguments |= {alias: values[name] for alias, name in self._aliases.items()}
        positional = [name for name in self._positional if name in arguments]
        # A reward with an `environment` parameter runs on that object's thread, since the object may hold
        # thread-bound resources such as a sqlite connection.
        names_instance = "environment" in self._episode_names and "environment" in self.parameters
        instance_thread = completions[0].environment if names_instance and not self.batched else None
        return CallArguments(arguments, positional, instance_thread, may_have_images)

    def _with_image_handles(self, completion: Completion) -> Completion:
        """Return a completion whose prompt, row and messages the reward function gets with PIL images."""
        example, convert = completion.example, self.context.with_image_handles
        # As in TRL, a prompt's messages have the images of the row's column too, and a string has none.
        prompt = example.prompt
        prompt = with_tags(prompt) if isinstance(prompt, str) else prompt_with_images(example)
        example = replace(example, prompt=convert(prompt), row=convert(example.row))
        return replace(completion, example=example, messages=convert(completion.messages))

    def _to_list(self, ids: Tokens) -> list[int]:
        """Return ids as the model's processor gives them, with one placeholder id for all images' tokens."""
        if has_images(ids):
            ids = to_placeholders(ids, self.context.images.processor.placeholder_id)
        return ids.tolist()

    def _check_aliases(self, example: Example) -> None:
        """Raise if a parameter gets the prompt or completion by position, but is named like something else.

        In `reward(prompt, answer)`, for example, `answer` would receive the completion.
        """
        remedy = f"Name the parameters {', '.join(self._standard_names())}, and then any columns."
        meanings = {alias: name.removesuffix("s") for alias, name in self._aliases.items()}
        for alias, meaning in meanings.items():
            if alias in example.row or (alias in self._prompt_columns and meaning != "prompt"):
                raise UserError(
                    f"In {self.label}, the parameter `{alias}` could be the {meaning}, because of its "
                    f"position, or the dataset's column of that name. {remedy}"
                )
        for alias, meaning in meanings.items():
            if re.search(rf"(?:^|_)(?:{_CONTRADICTING_WORDS[meaning]})s?(?:_|$)", alias.lower()):
                raise UserError(
                    f"In {self.label}, the parameter `{alias}` would get the {meaning} because of its "
                    f"position, but its name suggests something else. {remedy}"
                )

    def _takes_episode_argument(self, name: str) -> bool:
        is_implicit = self._has_kwargs and name in self.IMPLICIT_EPISODE_ARGUMENTS
        return name in self._episode_names and (name in self.parameters or is_implicit)

    def _episode_values(self, completion: Completion) -> dict[str, Any]:
        """Return those of `messages`, `turn_ids` and `environment(s)` that the reward function takes."""
        values: dict[str, Any] = {}
        for name in filter(self._takes_episode_argument, self._episode_names):
            if name in completion.example.row:
                continue  # `**row` gets the column of that name instead
            if name == "messages":
                values[name] = completion.messages
            elif name == "turn_ids":
                values[name] = [(self._to_list(prompt), list(ids)) for prompt, ids in completion.turns]
            else:
                handle = completion.environment
                values[name] = None if handle is None else InstanceHandle(handle)
        return values

    def _decode_without_special_tokens(self, completion: Completion) -> str:
        """Return the completion's text as TRL and verl decode it."""
        chat = self.context.chat
        return chat.tokenizer.decode(completion.ids, skip_special_tokens=True) if chat else completion.text

    # The methods below define the calling convention, and subclasses override them.

    def _bind_by_position(self, kinds: dict[str, Any]) -> None:
        """Give the prompt and the completion to the first two parameters, if their names mean nothing else.

        This supports signatures such as `(p, c)` and `(prompt, text)`.
        """
        standard = list(self._standard_names())
        first_two = [name for name, kind in kinds.items() if kind <= Parameter.POSITIONAL_OR_KEYWORD][:2]
        # `reward(prompt, *args)` gets the completion in `args`. `reward(*args)` gets nothing by position: it
        # may be a decorator's wrapper, which hides the order of the real parameters.
        if Parameter.VAR_POSITIONAL in kinds.values() and first_two == standard[:1]:
            first_two = standard
            self.parameters |= dict.fromkeys(standard, True)
        if len(first_two) < 2:
            return
        unknown = {
            name: meaning
            for name, meaning in zip(first_two, standard)
            if name not in (*BUILT_IN_ARGUMENTS, *self._episode_names)
            and not {meaning, meaning.removesuffix("s")} & self.parameters.keys()
        }
        if len(unknown) == 2 or first_two[0] == standard[0] or first_two[0].startswith("_"):
            self._aliases = unknown
        if [self._aliases.get(name, name) for name in first_two] == standard:
            self._positional = list(dict.fromkeys(first_two + self._positional))

    def _standard_names(self) -> tuple[str, ...]:
        """Return the names of the reward's main arguments, such as ("prompt", "completion").

        In every convention the second one is the completion.
        """
        return ("prompts", "completions") if self.batched else ("prompt", "completion")

    def _takes_completion(self) -> bool:
        """Return whether some named parameter depends on what the model generated."""
        names = (*self.parameters, *self._aliases.values())
        return any(name in (*COMPLETION_ARGUMENTS, *self._episode_names) for name in names)

    def _available_names(self, example: Example) -> set[str]:
        """Return the argument names that can be supplied for this example, apart from multi-turn ones."""
        names = {*example.row, *self._prompt_columns, *BUILT_IN_ARGUMENTS, *self._aliases}
        return names if self.batched else names - {"prompts", "completions"}

    def _takes(self, name: str) -> bool:
        """Return whether the function is passed the argument `name`, as a parameter or through `**kwargs`."""
        if name in self.parameters:
            return True
        if not self._has_kwargs:
            return False
        # `**kwargs` gets the prompt and the completion only if no named parameter does. It never gets
        # `trainer_state`, `log_extra` or `log_metric`.
        if name in ("prompt", "prompts", "completion", "completions"):
            is_bound = name in self._aliases.values() or name.removesuffix("s") in self.parameters
            return name in self._standard_names() and not is_bound
        return name not in PER_CALL_ARGUMENTS

    def _values(self, completion: Completion) -> dict[str, Any]:
        """Return the value of every available argument for one completion."""
        example = completion.example
        self.check(example)
        return {
            **dict.fromkeys(self._prompt_columns, example.prompt),
            **example.row,
            **dict.fromkeys(("prompt", "prompts"), example.prompt),
            **dict.fromkeys(("completion", "completions"), completion.text),
            "completion_ids": completion.ids,
            "truncated": completion.truncated,
        }


class TrlArgumentBuilder(ArgumentBuilder):
    """Builds arguments as TRL's `GRPOTrainer._calculate_rewards` does: a list for each, all by keyword.

    A column that only some rows have is None in the others.
    """

    IMPLICIT_EPISODE_ARGUMENTS = ("environments",)

    def _bind_by_position(self, kinds: dict[str, Any]) -> None:
        """Bind nothing, since TRL passes every argument by keyword."""

    def _available_names(self, example: Example) -> set[str]:
        names = super()._available_names(example) | set(self.context.columns)
        return names if "data_completion" in names else names - {"completion"}

    def _takes(self, name: str) -> bool:
        if name in self.parameters:
            return True
        return self._has_kwargs and name not in ("prompt", "completion", "truncated")

    def _values(self, completion: Completion) -> dict[str, Any]:
        example = completion.example
        self.check(example)
        prompt, ids = example.prompt, completion.ids
        generated: str | Messages
        if self._episode_names and completion.messages is not None:
            prompt, generated = completion.messages[: completion.prompt_messages], completion.after_prompt
            ids = [token for span in _ids_after_prompt(completion) for token in self._to_list(span)]
        elif isinstance(prompt, str):
            generated = self._decode_without_special_tokens(completion)
        else:
            generated = [self._parse_message(completion)]
        return {
            **dict.fromkeys(self.context.columns),
            **dict.fromkeys(self._prompt_columns, example.prompt),
            **example.row,
            "completion": example.row.get("data_completion"),  # in TRL, the singular is a dataset column
            **dict.fromkeys(("prompt", "prompts"), prompt),
            "completions": generated,
            "completion_ids": ids,
            "truncated": completion.truncated,
        }

    def _parse_message(self, completion: Completion) -> dict[str, Any]:
        """Return the completion as an assistant message.

        A tokenizer with a `response_template` splits `reasoning_content` and `tool_calls` off the content.
        """
        tokenizer: Any = self.context.chat and self.context.chat.tokenizer
        if getattr(tokenizer, "response_template", None) is not None:
            prefix = self._to_list(completion.example.sequences[0].tokens)
            try:
                message = tokenizer.parse_response(completion.ids, prefix=prefix)
                if message is not None:
                    content = message.get("content") or ""
                    return message | {"content": content.removesuffix(tokenizer.eos_token or "")}
            except (ValueError, TypeError):
                pass  # a malformed or truncated tool call stays text
        return {"role": "assistant", "content": self._decode_without_special_tokens(completion)}


class VerlArgumentBuilder(ArgumentBuilder):
    """Builds the four arguments of verl's `compute_score`, or their plurals for a batch.

    Other parameters keep their defaults, as they do in verl.
    """

    IMPLICIT_EPISODE_ARGUMENTS = ()

    def check(self, example: Example) -> None:
        super().check(example)
        _, _, ground_truth, _ = self._standard_names()
        if ground_truth in self.parameters and not _find_ground_truths(example.row):
            raise self.context.missing_column_error(self.label, "answer", example)

    def _bind_by_position(self, kinds: dict[str, Any]) -> None:
        """Bind nothing, since verl passes every argument by keyword."""

    def _standard_names(self) -> tuple[str, ...]:
        return tuple(f"{name}s" for name in VERL_ARGUMENTS) if self.batched else VERL_ARGUMENTS

    def _takes_completion(self) -> bool:
        return self._standard_names()[1] in self.parameters

    def _available_names(self, example: Example) -> set[str]:
        built_in = (*self._standard_names(), *PER_CALL_ARGUMENTS, "completion_ids", "truncated")
        return {*example.row, *self._prompt_columns, *built_in}

    def _takes(self, name: str) -> bool:
        if name in self._standard_names():
            return self._has_kwargs or name in self.parameters
        return self.parameters.get(name, False)  # only if it is required

    def _values(self, completion: Completion) -> dict[str, Any]:
        row = completion.example.row
        values = (
            row.get("data_source"),
            self._decode_without_special_tokens(completion),
            next(iter(_find_ground_truths(row)), None),
            row.get("extra_info") or {},
        )
        return super()._values(completion) | dict(zip(self._standard_names(), values))


def select_argument_builder(
    function: str, parameters: Parameters, config: RewardConfig, context: RunContext
) -> ArgumentBuilder:
    """Infer a reward function's calling convention from its name and its parameters' names.

    TRL's convention applies only to a function that is listed in `reward.functions`.
    """
    label = f"{function}() in {config.path}"
    names = {name for name, *_ in parameters}
    is_named_as_in_verl = function == "compute_score" and not names & set(COMPLETION_ARGUMENTS)
    if is_named_as_in_verl or names & {"solution_str", "solution_strs"}:
        return VerlArgumentBuilder(label, parameters, "solution_strs" in names, context)
    if function == "reward_batch":
        return ArgumentBuilder(label, parameters, True, context)

    instances = names & set(INSTANCE_ARGUMENTS) & set(context.episode_arguments)
    takes_batch = "completions" in names or "environments" in instances
    takes_one = "completion" in names or (
        (function == "reward" or "environment" in instances) and "prompts" not in names
    )
    if takes_one and not takes_batch:
        return ArgumentBuilder(label, parameters, False, context)
    if not config.functions:
        raise UserError(
            f"{label} would be called on one completion at a time, but its parameters are those of a batch. "
            f"Rename it reward_batch to get lists of text, or set {config.key('functions')}=[{function}] "
            "to have it called as TRL would."
        )
    return TrlArgumentBuilder(label, parameters, True, context)


def _ids_after_prompt(completion: Completion) -> list[Tokens]:
    """Return an episode's ids after its first prompt, by sequence: model replies and environment messages.

    An environment message is left out if the chat template re-rendered the earlier turns differently when
    that message was added.
    """
    return [sequence.tokens[sequence.prompt_length :] for sequence in merge_turns(completion.turns)]


def _find_ground_truths(row: dict[str, Any]) -> list[Any]:
    """Return those of `reward_model.ground_truth`, `ground_truth` and `answer` that the row has, in order."""
    reward_model = row.get("reward_model")
    candidates = ((reward_model, "ground_truth"), (row, "ground_truth"), (row, "answer"))
    found = [holder[key] for holder, key in candidates if isinstance(holder, dict) and key in holder]
    if not found and isinstance(reward_model, dict):
        return [None]  # a null `ground_truth` is dropped when a Parquet file is read
    return found
