"""A sequence classifier as a reward. It reads text through its own tokenizer, never the policy's ids."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from padless.batch import Completion, Example
from padless.chat.special_tokens import SpecialTokenEscaper
from padless.chat.tokenizer import ChatTokenizer, collect_eos_ids
from padless.config import ModelConfig, RewardConfig
from padless.errors import UserError, first_line
from padless.model.classifier import load_classifier, load_classifier_tokenizer
from padless.rewards.base import ScoringAborted, ShouldStop, describe_completion
from padless.rewards.reply import ReplyExtractor
from padless.terminal import printable

Encoding = dict[str, list[int]]


class ClassifierReward:
    def __init__(self, config: RewardConfig, device: torch.device | str, wrapper: ReplyExtractor) -> None:
        self.name, self.max_tokens, self.wrapper = config.name_or_path, config.max_tokens, wrapper
        dtype = torch.float32 if torch.device(device).type == "cpu" else "auto"
        try:
            model = load_classifier(source := ModelConfig(str(self.name)), dtype)
            # The end of an overlong text is the part that the policy wrote.
            self.tokenizer = load_classifier_tokenizer(source, truncation_side="left")
        except (OSError, ValueError, RuntimeError) as error:
            reason = first_line(error)
            raise UserError(f"Cannot load reward.name_or_path={self.name}: {reason}") from error
        self.model = model.to(device).eval()
        self.label = self._label_index(config.label)

        self.input = config.input
        if self.input == "auto":
            self.input = "chat" if self.tokenizer.chat_template else "pair"
        if self.input == "chat" and not self.tokenizer.chat_template:
            raise UserError(f"reward.input=chat needs a chat template, and {self.name} has none.")
        text_config = model.config.get_text_config()
        self.escaper = _turn_markers(self.tokenizer, getattr(text_config, "eos_token_id", None))
        positions = getattr(text_config, "max_position_embeddings", None) or 0
        self.max_length = min(self.tokenizer.model_max_length, positions if positions > 0 else 2**20)
        self.pad_id = getattr(text_config, "pad_token_id", None)
        self.can_pad = self.pad_id is not None and self._ignores_padding()

    def check(self, example: Example) -> None:
        """Any row will do."""

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[float | None]:
        encodings = [self._encode(completion) for completion in completions]
        scores = torch.zeros(len(completions))
        for rows in self._batches([len(encoding["input_ids"]) for encoding in encodings]):
            if stop():
                raise ScoringAborted
            logits = self._logits([encodings[row] for row in rows])
            if self.label is None:
                scores[rows] = logits[:, 0]
            elif self.model.config.problem_type == "multi_label_classification":
                scores[rows] = logits[:, self.label].sigmoid()
            else:
                scores[rows] = logits.softmax(-1)[:, self.label]
        for completion, score in zip(completions, scores):
            if not score.isfinite():
                raise UserError(
                    f"The reward model {self.name} returned {score} on {describe_completion(completion)}."
                )
        return scores.tolist()

    def _label_index(self, label: str | None) -> int | None:
        indices = {name: index for index, name in self.model.config.id2label.items()}
        if len(indices) == 1 and label in (None, *indices):
            return None  # a reward model's one logit is its score
        if len(indices) == 2 and label is None:
            return 1
        if label not in indices:
            raise UserError(f"Set reward.label to a class of {self.name}: {printable(', '.join(indices))}.")
        return indices[label]

    def _encode(self, completion: Completion) -> Encoding:
        prompt, reply = completion.example.prompt, self.wrapper.reply(completion)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if completion.messages is not None:
            messages = completion.messages[: completion.prompt_messages] + completion.after_prompt[:-1]
        asked = completion.example.dialogue or {}
        if self.input == "chat":
            # As the policy was asked: with the row's system message, history, tools and template kwargs.
            if completion.messages is None and asked:
                messages = asked["prompt"]
                if asked.get("continues"):
                    messages, reply = messages[:-1], messages[-1]["content"] + reply
            kwargs = asked.get("template_kwargs", {}) | {"tools": asked.get("tools")}
            # Where a message spells a token that marks a turn, that stays text, as in `reward_model.py`.
            dialogue, kwargs = self.escaper.escape(
                [[*messages, {"role": "assistant", "content": reply}], kwargs]
            )
            try:
                texts = [self.tokenizer.apply_chat_template(dialogue, tokenize=False, **kwargs)]
            except TemplateError as error:
                raise UserError(
                    f"{self.name}'s template refuses {describe_completion(completion)}: {error}"
                ) from error
        else:
            context = "\n".join(str(message.get("content") or "") for message in messages)
            texts = {"pair": [context, reply], "joined": [context + reply], "completion": [reply]}[self.input]
        encoding = self.tokenizer(
            *texts,
            add_special_tokens=self.input != "chat",
            split_special_tokens=self.input != "chat"
            and not asked.get("raw"),  # a raw prompt marks its turns
            truncation=True,
            max_length=self.max_length,
        )
        if SpecialTokenEscaper.has_placeholder(texts[0]):
            ids = self.escaper.encode(texts[0])[-self.max_length :]
            return {name: [int(name == "attention_mask")] * len(ids) for name in encoding} | {
                "input_ids": ids
            }
        # An empty completion can come to no tokens, which no model takes.
        return dict(encoding if encoding["input_ids"] else self.tokenizer(" "))

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        rows = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        while rows:
            size = max(1, self.max_tokens // lengths[rows[0]]) if self.can_pad else 1
            yield rows[:size]
            rows = rows[size:]

    @torch.no_grad()
    def _logits(self, encodings: list[Encoding]) -> Tensor:  # [texts, labels]
        # The model finds a text's end by its own pad id, which the tokenizer's may differ from.
        width = max(len(encoding["input_ids"]) for encoding in encodings)
        inputs = {}
        for key in encodings[0]:
            fill = self.pad_id if key == "input_ids" else 0
            rows = [encoding[key] + [fill] * (width - len(encoding[key])) for encoding in encodings]
            inputs[key] = torch.tensor(rows, device=self.model.device)
        return self.model(**inputs).logits.float().cpu()

    def _ignores_padding(self) -> bool:
        """Some classifiers pool over pads or read the last position. Those score one text at a time."""
        short, long = (
            dict(self.tokenizer("A short text. " * repeats, truncation=True, max_length=self.max_length))
            for repeats in (1, 8)
        )
        tolerance = max(1e-4, 8 * torch.finfo(self.model.dtype).eps)
        alone, padded = self._logits([short])[0], self._logits([short, long])[0]
        return torch.allclose(alone, padded, rtol=tolerance, atol=tolerance)


def _turn_markers(tokenizer: Any, eos: int | list[int] | None) -> SpecialTokenEscaper:
    """The tokens that training keeps as text. All special ones, if the template is not one to train with."""
    if tokenizer.chat_template:
        with suppress(UserError):
            return ChatTokenizer(
                tokenizer, tokenizer.chat_template, {}, collect_eos_ids(tokenizer, eos)
            ).escaper
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return SpecialTokenEscaper(special, getattr(tokenizer, "backend_tokenizer", None))
