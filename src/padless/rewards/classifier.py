"""`reward=model`: scores completions with a sequence classifier."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from padless.batch import Completion, Example, Messages
from padless.chat.images import has_marker
from padless.chat.special_tokens import SpecialTokenEscaper, has_placeholder
from padless.chat.tokenizer import ChatTokenizer, collect_eos_ids
from padless.config import ModelConfig, RewardConfig
from padless.errors import UserError, first_line
from padless.images.identity import has_images
from padless.images.store import ImageStore
from padless.model.classifier import load_classifier, load_classifier_tokenizer
from padless.rewards.base import ScoringAborted, ShouldStop, describe_completion
from padless.rewards.classifier_images import ImageClassifier, sees_images
from padless.rewards.reply import ReplyExtractor, dialogue_before
from padless.terminal import printable

Encoding = dict[str, list[int]]


class ClassifierReward:
    """A reward model. It tokenises text itself, so its vocabulary may differ from the policy's.

    A model with one output scores by that logit, and a model with several by the probability of one class.
    """

    def __init__(
        self, config: RewardConfig, device: torch.device | str, extractor: ReplyExtractor, images: ImageStore
    ) -> None:
        self.name, self._config, self._images = config.name_or_path, config, images
        self.max_tokens = config.max_tokens
        self.extractor = extractor
        source = ModelConfig(str(self.name))
        dtype = torch.float32 if torch.device(device).type == "cpu" else "auto"
        try:
            model = load_classifier(source, dtype)
            # Truncate on the left, to keep the policy's reply at the end of the text.
            self.tokenizer = load_classifier_tokenizer(source, truncation_side="left")
        except (OSError, ValueError, RuntimeError) as error:
            reason = first_line(error)
            raise UserError(f"Cannot load {config.key('name_or_path')}={self.name}: {reason}") from error
        self.model = model.to(device).eval()
        self.label = self._label_index(config)

        self.input = config.input
        if self.input == "auto":
            self.input = "chat" if self.tokenizer.chat_template else "pair"
        if self.input == "chat" and not self.tokenizer.chat_template:
            raise UserError(
                f"{config.key('input')}=chat needs a chat template, and {self.name} has none. "
                f"Set {config.key('input')} to pair, joined or completion."
            )
        text_config = model.config.get_text_config()
        self.escaper = _build_escaper(self.tokenizer, getattr(text_config, "eos_token_id", None))
        positions = getattr(text_config, "max_position_embeddings", None) or 0
        self.max_length = min(self.tokenizer.model_max_length, positions if positions > 0 else 2**20)
        self.pad_id = getattr(text_config, "pad_token_id", None)
        self.can_pad = self.pad_id is not None and self._ignores_padding()

    def check(self, example: Example) -> None:
        """Raise if the prompt has images that the reward model cannot be shown. It reads no column."""
        if self.input != "completion" and any(has_images(each.tokens) for each in example.sequences):
            _ = self._image_classifier

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[float | None]:
        scores = torch.zeros(len(completions))
        for rows, logits in self._run(completions):
            if stop():
                raise ScoringAborted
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

    def _run(self, completions: list[Completion]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the indices of a few completions at a time, with their `[completions, labels]` logits."""
        encodings = {}
        for row, completion in enumerate(completions):
            messages, reply = dialogue_before(completion, self.extractor.reply(completion))
            if self.input != "completion" and has_marker(messages):
                classifier = self._image_classifier
                text = self._render_chat(completion, messages, reply, classifier)
                yield [row], classifier.logits(text, self.max_length)
            else:
                encodings[row] = self._encode(completion, messages, reply)
        for rows in self._batches({row: len(encoding["input_ids"]) for row, encoding in encodings.items()}):
            yield rows, self._logits([encodings[row] for row in rows])

    @cached_property
    def _image_classifier(self) -> ImageClassifier:
        if not (sees_images(self.model) and self.input == "chat"):
            key = self._config.key("input")
            cause = f"reads them only with {key}=chat" if sees_images(self.model) else "cannot see them"
            raise UserError(
                f"The prompts have images, and the reward model {self.name} {cause}. Use a multimodal reward "
                f"model with a chat template, or score the reply alone with {key}=completion."
            )
        source = ModelConfig(str(self.name))
        return ImageClassifier(self.model, self.tokenizer, source, self._images, self.escaper.placeholders)

    def _label_index(self, config: RewardConfig) -> int | None:
        """Return the index of the class to reward, or None if the model has a single output."""
        label = config.label
        indices = {name: index for index, name in self.model.config.id2label.items()}
        if len(indices) == 1 and label in (None, *indices):
            return None
        if len(indices) == 2 and label is None:
            return 1
        if label not in indices:
            raise UserError(
                f"Set {config.key('label')} to the class of {self.name} that should be rewarded. "
                f"Its classes: {printable(', '.join(indices))}."
            )
        return indices[label]

    def _encode(self, completion: Completion, messages: Messages, reply: str) -> Encoding:
        """Tokenise the prompt and the reply as a chat, a text pair or one string, as `reward.input` says."""
        is_chat = self.input == "chat"
        if is_chat:
            texts = [self._render_chat(completion, messages, reply)]
        else:
            messages, reply = dialogue_before(completion, self.extractor.reply(completion), as_seen=False)
            context = "\n".join(str(message.get("content") or "") for message in messages)
            texts = {"pair": [context, reply], "joined": [context + reply], "completion": [reply]}[self.input]
        is_raw = (completion.example.dialogue or {}).get("raw")  # a raw prompt spells out its own turn tokens
        encoding = self.tokenizer(
            *texts,
            add_special_tokens=not is_chat,
            split_special_tokens=not is_chat and not is_raw,
            truncation=True,
            max_length=self.max_length,
        )
        if has_placeholder(texts[0]):
            ids = self.escaper.encode(texts[0])[-self.max_length :]
            masks = {name: [1 if name == "attention_mask" else 0] * len(ids) for name in encoding}
            return masks | {"input_ids": ids}
        # An empty completion may give no tokens, which no model accepts, so encode a space instead.
        return dict(encoding if encoding["input_ids"] else self.tokenizer(" "))

    def _render_chat(
        self, completion: Completion, messages: Messages, reply: str, images: ImageClassifier | None = None
    ) -> str:
        """Apply the reward model's chat template to the dialogue as the policy saw it.

        That includes the row's system message, history, tools and template kwargs.
        """
        dialogue = completion.example.dialogue or {}
        kwargs = dialogue.get("template_kwargs", {}) | {"tools": dialogue.get("tools")}
        # Keep special tokens inside messages as plain text, as the `reward_model.py` recipe does in training.
        escaper = images.escaper if images else self.escaper
        messages, kwargs = escaper.escape([[*messages, {"role": "assistant", "content": reply}], kwargs])
        apply_template = partial(self.tokenizer.apply_chat_template, tokenize=False, **kwargs)
        try:
            return images.render(messages, apply_template) if images else apply_template(messages)
        except TemplateError as error:
            raise UserError(
                f"The chat template of the reward model {self.name} rejects "
                f"{describe_completion(completion)}: {error}"
            ) from error

    def _batches(self, lengths: dict[int, int]) -> Iterator[list[int]]:
        """Yield batches of indices of similar-length texts, each within `reward.max_tokens` when padded."""
        rows = sorted(lengths, key=lengths.__getitem__, reverse=True)
        while rows:
            size = max(1, self.max_tokens // lengths[rows[0]]) if self.can_pad else 1
            yield rows[:size]
            rows = rows[size:]

    @torch.no_grad()
    def _logits(self, encodings: list[Encoding]) -> Tensor:  # [texts, labels]
        # Pad with the model's pad id and not the tokenizer's, since the model uses it to find a text's end.
        width = max(len(encoding["input_ids"]) for encoding in encodings)
        inputs = {}
        for key in encodings[0]:
            fill = self.pad_id if key == "input_ids" else 0
            rows = [encoding[key] + [fill] * (width - len(encoding[key])) for encoding in encodings]
            inputs[key] = torch.tensor(rows, device=self.model.device)
        return self.model(**inputs).logits.float().cpu()

    def _ignores_padding(self) -> bool:
        """Return whether padding leaves the logits unchanged. If not, texts are scored one at a time.

        Some classifiers pool over pad tokens, or read the last position whatever it holds.
        """
        short, long = (
            dict(self.tokenizer("A short text. " * repeats, truncation=True, max_length=self.max_length))
            for repeats in (1, 8)
        )
        tolerance = max(1e-4, 8 * torch.finfo(self.model.dtype).eps)
        alone, padded = self._logits([short])[0], self._logits([short, long])[0]
        return torch.allclose(alone, padded, rtol=tolerance, atol=tolerance)


def _build_escaper(tokenizer: Any, eos: int | list[int] | None) -> SpecialTokenEscaper:
    """Return an object that keeps special tokens in a message as plain text, so they cannot fake a turn.

    The tokens that it escapes are the chat template's turn delimiters, as in training, or all special tokens
    if the template is missing or cannot be analysed.
    """
    if template := tokenizer.chat_template:
        with suppress(UserError):
            return ChatTokenizer(tokenizer, template, {}, collect_eos_ids(tokenizer, eos)).escaper
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return SpecialTokenEscaper(special, getattr(tokenizer, "backend_tokenizer", None))
