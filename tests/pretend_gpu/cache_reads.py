"""Counts what each replayed decode step reads of the key-value cache, from the operators that really run."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.card import storage_of, tensors_in


class CacheReads(TorchDispatchMode):
    """`steps` has the bytes read and the bytes filled. A block is filled once, however many rows read it."""

    def __init__(self):
        super().__init__()
        self.steps, self._cache, self._read = [], set(), 0
        self.operators = set()  # the names of those that read the cache

    def watching(self, engine):
        """Return a copy of the engine whose decode steps are counted."""

        def make(*arguments, **options):
            decoder = engine.decoder.make(*arguments, **options)
            cache = [states for layer in decoder.kv_cache.layers for states in (layer.keys, layer.values)]
            self._cache = {storage_of(states).data_ptr() for states in cache}
            per_token = sum(states[0, :, 0].nbytes for states in cache)
            replay, record = decoder.graphs.replay, decoder.graphs._capture

            def counted(spec, step, state):
                paths, counts = decoder.scheduler.running.values(), {}
                for path, position in zip(paths, state[3 * spec.rows :].tolist()):
                    for block, count in path.spans(position + 1):
                        counts[block] = max(count, counts.get(block, 0))
                self._read = 0
                with self:
                    result = replay(spec, step, state)
                self.steps.append((self._read, sum(counts.values()) * per_token))
                return result

            def recording(*arguments):
                recorded, self._read = record(*arguments), 0  # a capture is counted apart, by the card
                return recorded

            decoder.graphs.replay, decoder.graphs._capture = counted, recording
            return decoder

        return replace(engine, decoder=engine.decoder._replace(make=make))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **kwargs or {})
            cached = [tensor for tensor in tensors_in(args) if self._is_cached(tensor)]
            if cached and "flash_attention" in operator.name():
                keys = kwargs["seqused_k"][args[3].diff() > 0]
                self._read += int(keys.sum()) * sum(x.shape[-2:].numel() * x.itemsize for x in cached)
            elif not any(map(self._is_cached, tensors_in(result))):  # neither a view nor a write
                self._read += sum(states.nbytes for states in cached)
                self.operators |= {operator.name()} if cached else set()
        return result

    def _is_cached(self, tensor):
        return storage_of(tensor).data_ptr() in self._cache
