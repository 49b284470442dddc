"""Samples one completion of the stand-in server, token by token, with vLLM's sampling and stop rules."""

import random

import torch

IMPOSSIBLE = -9999.0  # JSON has no minus infinity


def truncated(logits, top_k=0, top_p=1.0, min_p=0.0):
    if min_p:
        logits = logits.masked_fill(logits.softmax(0) < min_p * logits.softmax(0).max(), -torch.inf)
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(0).sort(descending=True)
        logits = logits.index_fill(0, order[probabilities.cumsum(0) - probabilities >= top_p], -torch.inf)
    return logits


def prompt_logprobs(logits, prompt):
    return [None] + [
        {str(token): {"logprob": row[token].item(), "rank": (row >= row[token]).sum().item()}}
        for row, token in zip(logits.log_softmax(1), prompt[1:])
    ]


class Reply:
    def __init__(self, body, limit, tokenizer, end_ids):
        self.body, self.limit, self.tokenizer = body, limit, tokenizer
        self.end_ids = [] if body.get("ignore_eos") else end_ids
        self.generator = torch.Generator().manual_seed(
            body.get("seed", random.SystemRandom().getrandbits(63))
        )
        self.ids, self.logprobs, self.spans, self.text = [], [], [], ""
        self.finish_reason = self.stop_reason = self.cache = self.prompt_logprobs = None
        self.sent_tokens = self.sent_text = 0
        stop = body.get("stop", [])
        self.stops = [stop] if isinstance(stop, str) else stop

    def sample(self, raw, label, raw_logprobs, forced):
        body, logits = self.body | forced, raw.clone()
        if (penalty := body.get("repetition_penalty", 1)) != 1:
            seen = body["prompt"] + self.ids
            logits[seen] = torch.where(raw[seen] > 0, raw[seen] / penalty, raw[seen] * penalty)
        if (temperature := body.get("temperature", 1)) and not raw.isnan().any():
            cuts = {key: body[key] for key in ("top_k", "top_p", "min_p") if key in body}
            logits = truncated(logits / temperature, **cuts)
            token = torch.multinomial(logits.softmax(0), 1, generator=self.generator).item()
        else:
            token = logits.argmax().item()
        logprobs = (raw if raw_logprobs else logits).log_softmax(0).clamp(min=IMPOSSIBLE)
        others = body.get("logprob_token_ids") or logprobs.topk(body.get("logprobs", 0)).indices.tolist()
        self.logprobs.append({other: logprobs[other].item() for other in [token, *others]})
        if not self.spans or self.spans[-1]["version"] != label:
            self.spans.append({"version": label, "start": len(self.ids)})
        self.ids.append(token)
        self.spans[-1]["end"] = len(self.ids)
        self._check_for_the_end(token)

    def _check_for_the_end(self, token):
        if token in self.end_ids:
            self.finish_reason = "stop"
        elif token in self.body.get("stop_token_ids", []):
            self.finish_reason, self.stop_reason = "stop", token
        else:
            self.text = self._decode(self.ids)
            if found := [(self.text.index(stop), stop) for stop in self.stops if stop in self.text]:
                start, self.stop_reason = min(found)
                self.finish_reason, self.text = "stop", self.text[:start]
            elif len(self.ids) == self.limit:
                self.finish_reason = "length"

    def _decode(self, ids):
        text = self.tokenizer.decode(ids, skip_special_tokens=self.body.get("skip_special_tokens", True))
        return text.rstrip("\ufffd")  # the next token may complete the character

    def chunk_is_due(self):
        waiting = len(self.ids) - self.sent_tokens
        return self.finish_reason or not self.sent_tokens or waiting >= self.body.get("stream_interval", 1)

    def take_choice(self):
        """Return the output that is not yet sent. Text that might begin a stop string is held back."""
        body, start = self.body, self.sent_tokens
        held = 0 if self.finish_reason else max(map(len, self.stops), default=1) - 1
        text = self.text[self.sent_text : max(len(self.text) - held, 0)]
        self.sent_tokens, self.sent_text = len(self.ids), self.sent_text + len(text)
        with_ids, with_spans = body.get("return_token_ids"), body.get("return_weight_versions")
        return {
            "index": 0,
            "text": text,
            "logprobs": self._logprobs_from(start) if "logprobs" in body else None,
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
            "prompt_token_ids": body["prompt"] if with_ids and not start else None,
            "token_ids": self.ids[start:] if with_ids else None,
            "weight_versions": self.spans if with_spans and self.finish_reason else None,
        }

    def _logprobs_from(self, start):
        name = "token_id:{}".format if self.body.get("return_tokens_as_token_ids") else self.tokenizer.decode
        ids, rows = self.ids[start:], self.logprobs[start:]
        return {
            "token_logprobs": [row[token] for token, row in zip(ids, rows)],
            "tokens": [name(token) for token in ids],
            "top_logprobs": [{name(token): value for token, value in row.items()} for row in rows],
        }
