"""The cost model of the local engine, and the launches of a compiled decode step that it counts."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from padless.config import RunConfig
from padless.engines.local.fast_decoder import FastDecoder
from padless.engines.local.select_decoder import FAST, DecoderChoice
from padless.kernels.attention import AttentionLayer, AttentionOptions
from padless.selftest.cost.distributed import meta_ranks
from padless.selftest.cost.generation import GenerationCounter, ScriptedRequest
from padless.selftest.cost.inductor import CountingBackend
from padless.selftest.cost.learners import H100Run
from padless.selftest.cost.timing import GraphCapture, GraphReplay, Hardware, Kernel, Sync, replay
from padless.selftest.models import SMALL, build_engine, run_requests

PROMPT_LENGTHS, STEPS = (250, 300), 20  # the first reply grows into a second block, across two bursts


def replayed_kernels(layers, backend):
    """Decode with a small Qwen3 on the meta device, and return the kernels of each CUDA graph replay."""
    config = AutoConfig.for_model("qwen3", **SMALL | {"num_hidden_layers": layers})
    counter, attention = GenerationCounter(), [AttentionLayer(4, 2, 64, 64, AttentionOptions(0.125))] * layers
    make = partial(FastDecoder, attention_layers=attention, recurrent_layers={}, flash=True, compiled=True)
    decoder = DecoderChoice(FAST, make).using("", capture=counter.capture)
    requests = [ScriptedRequest(np.full(n, n % 256), n, STEPS, 1.0, length=STEPS) for n in PROMPT_LENGTHS]
    with meta_ranks() as ranks:
        weights = H100Run(RunConfig(), config, ranks, backend=backend).frozen().weights
        with counter.watching(used_bytes=0):
            run_requests(build_engine(weights, decoder, range(1)), requests)
    assert (counter.steps, counter.replays, counter.captures) == (STEPS, STEPS, 1)
    return [entry.kernels for _, entry in counter._trace if isinstance(entry, GraphReplay)]


def test_a_compiled_decode_step_makes_few_launches_and_reads_each_cached_token_once():
    backend = CountingBackend()
    shallow, deep = replayed_kernels(2, backend), replayed_kernels(3, backend)
    two, three = (sum(kernel.launches * times for kernel, times in steps[0]) for steps in (shallow, deep))
    assert three - two <= 20 and two + 26 * (three - two) <= 650  # Qwen3-0.6B has 28 layers

    for step, kernels in enumerate(shallow):
        ((attention, layers),) = [pair for pair in kernels if pair[0].kind == "attention"]
        keys_and_values = sum(n + step for n in PROMPT_LENGTHS) * 2 * 2 * 64 * 2
        assert layers == 2 and keys_and_values < attention.bytes < keys_and_values + 5000  # with the queries


def test_a_step_that_reads_a_tensor_back_cannot_be_captured():
    with GenerationCounter() as counter, pytest.raises(RuntimeError, match="waits for the host"):
        counter.capture(lambda inputs: inputs * int(inputs[0]), torch.ones(2, dtype=torch.long).to("meta"))


def test_the_gpu_waits_for_the_host_to_launch_short_kernels_except_in_a_cuda_graph():
    hardware, kernel = Hardware(1, launch_seconds=0, host_launch_seconds=3), Kernel("eager", "", 1)
    graph = GraphReplay(((kernel, 10),))
    traces = [kernel] * 10, [graph] * 2, [graph, Sync(), graph], [graph, GraphCapture(10), graph]
    seconds = [replay([(0, entry) for entry in trace], hardware)[0].seconds for trace in traces]
    assert seconds == [10 * 3 + 1, 3 + 20, 2 * 13, 2 * 13 + 2 * 10 * 3]
