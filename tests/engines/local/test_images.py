"""The local engine on prompts with images, against transformers' own processor and model."""

from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.config import ModelConfig
from padless.engines.interface import Workload
from padless.engines.local import fast_decoder, prefill, scheduler
from padless.engines.local.block_manager import BlockManager
from padless.engines.local.images import PromptImages
from padless.engines.local.select_decoder import FAST, PLAIN_DECODERS
from padless.errors import UserError
from padless.images.identity import image_runs, image_token_ids, split_image_ids, to_placeholders
from padless.layout.inputs import Layout
from padless.model.loading import load_model
from padless.model.vision.features import ImageFeatures
from padless.model.vision.positions import has_three_axis_positions, three_axis_positions
from padless.model.vision.tower import load_tower
from padless.selftest.models import build_requests, request_to_sequence, run_requests
from tests.building import Letters, engine, learner_of
from tests.engines.local.test_engine import ENDLESS, ONE_TOKEN_A_STEP, output_ids, positions_fed, variants
from tests.images.cases import FIRST, SECOND, TALL, tokenise
from tests.images.test_start_up import no_kernel_checks, start  # noqa: F401
from tests.tiny import VOCABULARY
from tests.tiny_vision import FAMILIES, VISION_VOCABULARY, StockModel, load_chat, save_tiny_vision

# The stock model cannot be fed a placeholder that has no image, so the special tokens end a reply.
STOP_AT_SPECIAL = Letters(frozenset([*range(20), *range(VOCABULARY, VISION_VOCABULARY)]))


class Setting:
    """A tiny model's local engine, and its stock twin."""

    def __init__(self, folder):
        self.folder = folder
        self.chat, self.stock, source = load_chat(folder), StockModel(folder), ModelConfig(str(folder))
        self.features = ImageFeatures(self.chat.images, partial(load_tower, source))
        self.layout = Layout("shared_prefix")
        if has_three_axis_positions(self.stock.model.config):
            self.layout = replace(
                self.layout, three_axis_positions=partial(three_axis_positions, self.chat.images)
            )
        self.images = PromptImages(self.features, self.layout)
        self.engine = engine(load_model(source), STOP_AT_SPECIAL)
        self.engine.decoder = self.engine.decoder.with_images(self.images)

    def prompt(self, *content):
        return tokenise(self.chat, content)

    def two_turns(self, local_engine):
        """Sample groups whose prompts differ in their pixels, and then second turns with a new image."""
        prompts = [self.prompt(x, "Which?") for x in (FIRST, SECOND)] + [self.prompt("No image")]
        first = build_requests(prompts, 2, 5)
        second, next_turn = [], self.prompt("And", TALL)
        with local_engine.session(Workload(6, 2 * len(next_turn) + len(prompts[0]))):
            for request in first:
                local_engine.add_request(request)
            while local_engine.has_unfinished_requests:
                for request in local_engine.step():
                    if request in first[::2]:
                        history = [*request.prompt, *request.ids[:-1], *next_turn]
                        second += build_requests([history], 1, 3)
                        local_engine.add_request(second[-1])
        return first + sorted(second, key=lambda request: request.prompt.tolist())

    @torch.no_grad()
    def assert_matches_stock(self, requests):
        for request in requests:
            ids = request_to_sequence(request).tokens[:-1]
            keys, indices = split_image_ids(ids[ids < 0])
            inputs = self.stock.inputs([self.chat.images.store.read(int(key)) for key in keys[indices == 0]])
            by_token = {"input_ids": to_placeholders(ids, self.chat.images.processor.placeholder_id)}
            by_token |= {
                "attention_mask": ids * 0 + 1,
                "token_type_ids": ids < 0,
                "mm_token_type_ids": ids < 0,
            }
            inputs |= {
                name: torch.tensor(by_token[name])[None].long() for name in by_token.keys() & inputs.keys()
            }
            logits = self.stock.model(**inputs, use_cache=False).logits[0, -len(request.ids) :]
            expected = logits.log_softmax(-1)[range(len(request.ids)), request.ids]
            torch.testing.assert_close(torch.tensor(request.logprobs), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    built = {}

    def build(family):
        if family not in built:
            built[family] = Setting(save_tiny_vision(tmp_path_factory.mktemp(family), family))
        return built[family]

    return build


@pytest.mark.parametrize("family", FAMILIES)
def test_every_turns_logprobs_are_the_stock_models(family, setting):
    run = setting(family)
    assert run.engine.decoder.name == FAST
    requests = run.two_turns(run.engine)
    run.assert_matches_stock(requests[::2] + requests[7:8])
    pair = build_requests([run.prompt(x, "Which?") for x in (FIRST, SECOND)], 1, 1, temperature=0)
    run_requests(run.engine, pair)
    assert abs(pair[0].logprobs[0] - pair[1].logprobs[0]) > 0.005, "the pixels must matter"


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_tokens_do_not_depend_on_the_decoder_or_on_its_passes(family, setting, monkeypatch):
    run = setting(family)
    expected = run.two_turns(run.engine)
    monkeypatch.setattr(prefill, "PASS_TOKENS", 13)  # cuts inside an image
    monkeypatch.setattr(fast_decoder, "MERGED_TOKENS", 4)
    _, tight_with_graphs = variants(run.engine, budgets=[1])
    for decoder in tight_with_graphs, *(plain.with_images(run.images) for plain in PLAIN_DECODERS[:1]):
        again = run.two_turns(replace(run.engine, decoder=decoder))
        assert output_ids(again) == output_ids(expected)
        for request, other in zip(again, expected):
            assert request.logprobs == pytest.approx(other.logprobs, abs=1e-3)


@pytest.mark.parametrize("family, budget", [("qwen3_vl", 1), ("qwen3_5", 40_000)])
def test_a_preempted_request_goes_on_at_its_own_positions(family, budget, setting, monkeypatch):
    run, prefilled, prefill_ids = setting(family), [], scheduler._prefill_ids
    monkeypatch.setattr(scheduler, "HEADROOM", 0)
    monkeypatch.setattr(scheduler, "_prefill_ids", lambda x: prefilled.append(len(x.ids)) or prefill_ids(x))
    decoders = run.engine.decoder, next(variants(run.engine, [budget]))
    expected, actual = (
        run_requests(
            replace(run.engine, decoder=x, detokenizer=ENDLESS), build_requests([run.prompt(TALL)], 3, 12)
        )
        for x in decoders
    )
    assert any(prefilled) and output_ids(actual) == output_ids(expected)
    assert actual[-1].logprobs == pytest.approx(expected[-1].logprobs, abs=1e-3)


@ONE_TOKEN_A_STEP
def test_a_group_prefills_its_image_once_and_a_later_turn_does_not_again(setting):
    run = setting("idefics3")
    local_engine, prompt, image_tokens = replace(run.engine, detokenizer=ENDLESS), run.prompt(FIRST, "A?"), []
    counting = PromptImages(lambda ids: image_tokens.extend(ids) or run.features(ids), run.layout)
    local_engine.decoder = local_engine.decoder.with_images(counting)
    fed = positions_fed(local_engine)
    with local_engine.session(Workload(8, 200)):
        for requests in build_requests([prompt], 8, 2), build_requests([[*prompt, 30, 31]], 1, 1):
            for request in requests:
                local_engine.add_request(request)
            while local_engine.has_unfinished_requests:
                local_engine.step()
    assert image_tokens == [token for token in prompt if token < 0]
    assert sum(fed) <= len(prompt) - 1 + 8 * 2 + 3


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_prompt_may_end_with_an_image_token(family, setting):
    run = setting(family)
    prompt = run.prompt("See", TALL)
    prompt = prompt[: image_runs(np.array(prompt))[-1].stop]
    _, with_graphs = variants(run.engine, budgets=[1e6])
    local_engine = replace(run.engine, decoder=with_graphs)
    with local_engine.session(Workload(3, 200)):
        requests = build_requests([prompt], 3, 4)
        for request in requests:  # the later ones find all but the last token in the cache
            local_engine.add_request(request)
            local_engine.step()
        while local_engine.has_unfinished_requests:
            local_engine.step()
    run.assert_matches_stock(requests)


@pytest.mark.parametrize("family", ["idefics3", "gemma4"])
def test_a_sampled_placeholder_has_trainings_logprob_and_so_has_what_follows_it(family, setting):
    run = setting(family)
    placeholder, local_engine = (
        run.chat.images.processor.placeholder_id,
        replace(run.engine, detokenizer=ENDLESS),
    )
    prompt = run.prompt(FIRST, "Which?")
    sampled = run_requests(local_engine, build_requests([prompt], 200, 8, temperature=50))
    turn = next(request for request in sampled if placeholder in request.ids[:-1])
    (later,) = run_requests(local_engine, build_requests([[*prompt, *turn.ids, *run.prompt(SECOND)]], 1, 4))

    learner = learner_of(local_engine.weights.module, run.layout)
    learner.image_features = run.features
    for request in turn, later:
        sequence = replace(request_to_sequence(request), temperature=request.temperature)
        expected = learner.score(Batch.of([[sequence]]))[0]
        torch.testing.assert_close(
            torch.tensor(request.logprobs), expected, atol=1e-3 / request.temperature**0.5, rtol=0
        )


def test_a_prefill_that_must_keep_images_whole_does_not_start_from_half_of_one():
    image, blocks = image_token_ids(7, 80).tolist(), BlockManager(9, 32)
    prompt, cached = [*range(40), *image, 5, 6], blocks.match_prefix([])
    blocks.allocate(cached, 96)
    blocks.append(cached, prompt[:96])  # as if the later blocks had been evicted
    blocks.free(cached)
    waiting = deque(build_requests([prompt], 1, 1))
    (chunk,), _ = scheduler.Scheduler(blocks, 1, 1, whole_images=True).schedule(waiting)
    assert (chunk.start, chunk.tokens) == (40, [*image, 5])


@pytest.mark.usefixtures("no_kernel_checks")
def test_a_decoder_that_gets_images_wrong_is_replaced_or_later_refuses_them(setting, monkeypatch):
    monkeypatch.setattr(fast_decoder, "bidirectional_layers", lambda _: None)
    paths, checks, _ = start(setting("gemma3").folder, decodes=True)
    assert paths.decoder.name == "plain decoder" and "after an image" in checks.refused[FAST]

    paths, _, chat = start(setting("gemma3").folder, required=False, decodes=True)
    assert paths.decoder.name == FAST
    with pytest.raises(UserError, match="in the fast decoder, its decoded logits after an image"):
        tokenise(chat, [FIRST])
