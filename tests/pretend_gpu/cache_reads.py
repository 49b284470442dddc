"""Counts what each decode step reads of the key-value cache, from the operators that really run."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.card import storage_of, tensors_in


class CacheReads(TorchDispatchMode):
    """`steps` has the bytes read and the bytes filled. A prompt is filled once, however many rows read it."""

    def __init__(self):
        super().__init__()
        self.steps, self._cache, self._read = [], set(), 0

    def watching(self, engine):
        """The same engine, with its steps counted."""

        def make(*arguments, **options):
            decoder = engine.decoder.make(*arguments, **options)
            cache = [states for layer in decoder._layers for states in layer]
            self._cache = {storage_of(states).data_ptr() for states in cache}
            per_token = sum(states[0, :, 0].nbytes for states in cache) // 2  # prompts and rows have both
            logits, record = decoder.logits, decoder._record

            def counted(tokens, ages, oldest):
                prompts = {row.group: len(row.prompt) - 1 for row in decoder.rows}
                filled, self._read = sum(prompts.values()) + sum(ages.tolist()) + len(ages), 0
                with self:
                    result = logits(tokens, ages, oldest)
                self.steps.append((self._read, filled * per_token))
                return result

            def recording(*arguments):
                replay, self._read = record(*arguments), 0  # a capture is counted apart, by the card
                return replay

            decoder.logits, decoder._record = counted, record and recording
            return decoder

        return replace(engine, decoder=engine.decoder._replace(make=make))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **kwargs or {})
            cached = [tensor for tensor in tensors_in(args) if self._is_cached(tensor)]
            if cached and "varlen_attn" in operator.name():
                queries, keys = (offsets.diff() for offsets in args[3:5])
                self._read += int(keys[queries > 0].sum()) * sum(states[0].nbytes for states in cached)
            elif not any(map(self._is_cached, tensors_in(result))):  # neither a view nor a write
                self._read += sum(states.nbytes for states in cached)
        return result

    def _is_cached(self, tensor):
        return storage_of(tensor).data_ptr() in self._cache
