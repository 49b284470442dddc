"""`engine=vllm` on prompts with images.

The first tests also run on a real server at PADLESS_VLLM_VISION_URL. It must serve the model that
`save_tiny_vision(folder, head_dim=64)` writes, in fp32 and with the flags of `padless serve`.
"""

import asyncio
import io
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from padless.batch import Batch
from padless.config import ModelConfig
from padless.engines.vllm.checks import ServerRequirements
from padless.engines.vllm.client import GENERATE_ROUTE, VllmClient, new_session
from padless.engines.vllm.engine import VllmSampler
from padless.engines.vllm.weight_sync import WeightVersion
from padless.errors import UserError
from padless.layout.inputs import Layout
from padless.model.heads import Policy
from padless.model.identity import identify_model
from padless.model.loading import load_model
from padless.model.vision.features import ImageFeatures
from padless.model.vision.tower import load_tower
from padless.selftest.models import build_requests, request_to_sequence
from tests.building import learner_of
from tests.engines.vllm.plain_client import PlainClient
from tests.engines.vllm.stand_in.server import StandIn
from tests.engines.vllm.test_recipes import on
from tests.images.cases import FIRST, SECOND, TALL, tokenise
from tests.recipes.lab import lines, write_rows
from tests.tiny_vision import load_chat, save_tiny_vision

REAL_URL = os.environ.get("PADLESS_VLLM_VISION_URL")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if REAL_URL:
        return Path(PlainClient(REAL_URL).get("/v1/models")["data"][0]["id"])
    return save_tiny_vision(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def chat(folder):
    return load_chat(folder)


@pytest.fixture
def server(folder):
    with StandIn(folder, lora=False, layerwise_reload=True) as stand_in:
        yield stand_in


@pytest.fixture
def url(request, folder):
    if REAL_URL:
        PlainClient(REAL_URL).restore(folder)
        yield REAL_URL
        PlainClient(REAL_URL).restore(folder)
    else:
        yield request.getfixturevalue("server").url


def sample(url, folder, chat, *rounds, between=lambda: None):
    """Sample each round's requests at once, all through one sampler, and return them."""

    async def run():
        async with new_session() as session:
            client, version = VllmClient(url, session, timeout=20), WeightVersion("model", "run", 0)
            await client.set_weight_version(version)
            needs = ServerRequirements.from_model(
                identify_model(ModelConfig(str(folder))), 400, chat, [], 300
            )
            sampler = VllmSampler(client, version, needs, asyncio.Semaphore(8))
            for requests in rounds:
                await asyncio.gather(*(sampler.sample(request, 0, False) for request in requests))
                between()

    asyncio.run(run())
    return [request for requests in rounds for request in requests]


def uploads(server):
    return [body for body in server.sent_to(GENERATE_ROUTE) if "content_parts" in body]


def turned_and_translucent():
    image, exif = Image.open(io.BytesIO(TALL)).convert("RGBA"), Image.Exif()
    image.putalpha(100)
    exif[ExifTags.Base.Orientation] = 6
    image.save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def test_logprobs_are_trainings_even_with_a_sampled_placeholder_before_a_new_image(url, folder, chat):
    first, second = (tokenise(chat, [image, "Which?"]) for image in (FIRST, SECOND))
    reply = [40, chat.images.processor.placeholder_id, 41]
    next_turn = [*first, *reply, *tokenise(chat, [turned_and_translucent(), FIRST])]
    requests = sample(url, folder, chat, build_requests([first, second, next_turn], 1, 3))

    source = ModelConfig(str(folder))
    learner = learner_of(Policy(load_model(source), None), Layout("packed"))
    learner.image_features = ImageFeatures(chat.images, partial(load_tower, source))
    for request in requests:
        expected = learner.score(Batch.of([[request_to_sequence(request)]]))[0]
        torch.testing.assert_close(torch.tensor(request.logprobs), expected, atol=1e-3, rtol=0)


def test_an_image_is_sent_again_if_the_server_has_dropped_it(url, folder, chat):
    rounds = [build_requests([tokenise(chat, [FIRST])], 1, 3) for _ in range(2)]
    before, after = sample(
        url, folder, chat, *rounds, between=lambda: PlainClient(url).post("/reset_mm_cache")
    )
    assert before.ids == after.ids


def test_an_image_is_sent_once_for_all_samples_and_turns_and_continues_its_prompt(server, folder, chat):
    prompt = tokenise(chat, ["See", FIRST])
    later = [*prompt, 40, *tokenise(chat, ["And", SECOND])]
    sample(server.url, folder, chat, build_requests([prompt], 4, 1), build_requests([later], 2, 1))
    assert [len(body["content_parts"]) for body in uploads(server)] == [1, 1]
    # The server expands the last id to the image's delimiters and placeholders, so it caches the real prefix.
    context, real = uploads(server)[1]["token_ids"][:-1], server.sent_to(GENERATE_ROUTE)[-1]
    assert context == real["token_ids"][: real["features"]["mm_placeholders"]["image"][1]["offset"]]


@pytest.mark.parametrize(
    "config, message",
    [
        ({"mm_processor_kwargs": {"do_image_splitting": False}}, "--mm-processor-kwargs '{}'"),
        ({"mm_processor_cache_gb": 0}, "cannot keep images"),
        ({"language_model_only": True}, "has no vision tower"),
        ({}, "24 x 16 pixels in 4 tokens, and training lays it out differently, in 20"),
    ],
)
def test_a_server_that_would_see_other_images_gets_no_request_for_them(config, message, server, folder, chat):
    server.multimodal_config = config
    server.processor.image_processor.do_image_splitting = False
    with pytest.raises(UserError, match=message):
        sample(server.url, folder, chat, build_requests([tokenise(chat, [FIRST])], 1, 1))
    assert server.sent_to(GENERATE_ROUTE) == uploads(server)


def test_a_trained_tower_reaches_the_server_and_a_wrong_one_stops_the_run(lab, server, folder, tmp_path):
    (tmp_path / "first.png").write_bytes(FIRST)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Which?", "image": "first.png"}])
    settings = *on(server.url), f"model.name_or_path={folder}", f"data.path={rows}", f"data.eval_path={rows}"
    settings += "eval.max_examples=0", "train.batch_size=1", "train.max_steps=2", "optimizer.lr=0.03"
    run = partial(lab.run, "grpo")

    projection = server.engine.model.model.connector.modality_projection.proj.weight.data
    projection.neg_()
    assert "sees images differently" in run(tmp_path / "wrong", *settings, fails=True).stderr
    server.stop()
    projection.neg_()
    server.start()

    run(tmp_path / "run", *settings, "model.train_vision=true")
    assert all(step["rollout/logprob_gap"] < 1e-3 for step in lines(tmp_path / "run"))
    assert not np.allclose(
        server.engine.model.model.connector.modality_projection.proj.weight.data, projection
    )
    assert "vision tower of an earlier run" in run(tmp_path / "frozen", *settings, fails=True).stderr
