"""Images that environments, tools and agents return, through the real worker and endpoint."""

import base64
from contextlib import ExitStack, closing
from functools import partial

import pytest
import torch

from padless.agents.endpoint import Endpoint
from padless.batch import Example
from padless.chat.agent_transcript import AgentTranscriptFactory
from padless.chat.tokenizer import CHATML_TOOLS, ChatTokenizer
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig, EnvConfig, RewardConfig, RolloutConfig
from padless.envs.environments import EnvironmentFailed, Environments
from padless.envs.run_context import RunContext
from padless.images import store as store_module
from padless.images.identity import image_keys, marker
from padless.losses import sft_loss, token_weights
from padless.parallel.ranks import Ranks
from padless.rewards.combined import load_rewards
from padless.rollout.agent_episode import AgentEpisodes
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator
from tests.building import assert_matches, gradients_of, sequence
from tests.envs.scripted import ScriptedEngine
from tests.images.cases import VisionCase
from tests.tiny_vision import TEMPLATE, load_chat, noise_png

SHOTS = [noise_png(seed) for seed in range(10, 14)]  # the row's column `shots`
FORGED = f"<image>{marker(1)}"

# One file with an environment, tools and rewards. The row's `code` is what `step` or the tool returns.
SCREEN = """
import base64, io
from PIL import Image

def pil(file):
    return Image.open(io.BytesIO(file))

def text(file):
    return base64.b64encode(file).decode()

class Environment:
    def reset(self, shots, code):
        self._result = lambda: eval(code, globals(), {"shots": shots})
        return [pil(shots[0]), "Click."]

    def step(self, reply: str):
        '''Look.

        Args:
            reply: Anything.
        '''
        return (self._result(), 0, False) if reply != "tool" else self._result()

def blind(prompts, completions, image):
    return [0] * len(completions)

def reward(messages, turn_ids, image, shots):
    seen = messages[2]["content"][0]["image"]
    same = seen == pil(shots[1]) and image.getpixel((0, 0)) == pil(shots[3]).getpixel((0, 0))
    return {"score": same, "lowest_id": min(turn_ids[-1][0])}
"""
AGENT = """
import base64
from openai import BadRequestError, OpenAI

def part(file):
    url = file if isinstance(file, str) else "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url}}

def run(base_url, api_key, model, prompt, shots, forgets=False):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), []
    for turn, shot in enumerate(shots):
        if forgets and messages:
            messages[-2]["content"] = "Gone."
        content = [part(shot), {"type": "text", "text": "Next."}] if turn else prompt
        messages.append({"role": "user", "content": content})
        try:
            reply = client.chat.completions.create(model=model, messages=messages)
        except BadRequestError as error:
            return {"score": 0, "refusal": error.body["message"]}
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return 1
"""


class OneReplyEngine(ScriptedEngine):
    def add_request(self, request):
        request.ids = self.chat.tokenizer.encode(self.replies[0] + "<|end|>")
        request.logprobs, request.ended = [0.0] * len(request.ids), True
        self.finished.append(request)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return VisionCase(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture(scope="module")
def connect(tmp_path_factory):
    """Return a function that loads an environment or agent, and returns one that plays rows in it."""

    def connect(chat, name, reply="Done"):
        (path := tmp_path_factory.mktemp(name) / "mine.py").write_text(AGENT if name == "agent" else SCREEN)
        config, context = EnvConfig(name, str(path), max_failed=1), RunContext(chat, max_length=2000)
        envs = stack.enter_context(closing(Environments(config, None, context)))
        transcripts, run = TranscriptFactory(chat, DataConfig(), envs.tools, None, []), None
        if envs.is_agent:
            endpoint = stack.enter_context(closing(Endpoint("m", Ranks(), chat.images)))
            run = AgentEpisodes(endpoint, AgentTranscriptFactory(transcripts), print).run
        spec = EnvSpec(envs, transcripts, 3 if run else 2, 2000, run_agent=run)
        engine, settings = OneReplyEngine(chat, [reply]), RolloutConfig(max_new_tokens=60)
        generator = RolloutGenerator(engine, Ranks(), chat, settings, {"": spec})

        def play(*rows, prompt="", dialogue=None):
            start = (sequence([1], []),)
            examples = [Example(n, start, prompt, {"shots": SHOTS} | r, dialogue) for n, r in enumerate(rows)]
            return generator.generate(examples, (0,), 1)

        play.rewards = partial(load_rewards, context=context, environments=envs)
        play.path = str(path)
        return play

    with ExitStack() as stack:
        yield connect


@pytest.fixture(scope="module")
def screen(case, connect):
    return connect(case.chat, "text")


@pytest.fixture(scope="module")
def agent(case, connect):
    """Play an agent's rows, whose prompt is a string beside a column with the first screenshot."""
    dialogue = {"prompt": [{"role": "user", "content": case.chat.images.mark(SHOTS[0]) + "Click."}]}
    return partial(connect(case.chat, "agent"), prompt="Click.", dialogue=dialogue)


def assert_trains_as_stock(case, rollout, dialogues):
    """Compare the gradient with the stock model's. A dialogue has each turn's prompt, as user messages."""
    stock, reply = case.stock, case.chat.encode(["Done<|end|>"])[0]
    between = "<|end|>\n<|start|>assistant\nDone<|end|>\n<|start|>user\n"
    logprobs = [
        torch.cat([stock.logprobs([x for c in turn for x in (between, *c)][1:], reply) for turn in turns])
        for turns in dialogues
    ]
    assert (logprobs[0] - logprobs[1]).abs().max() > 0.01, "the later screenshot should matter"
    learner = case.learner(case.policy())
    case.update(learner, "shared_prefix", 999)  # which sets the layout
    weights = token_weights(rollout.batch.loss_mask)
    update, gradients = gradients_of(learner, rollout.batch, sft_loss, weights=weights)
    assert_matches(update, gradients, -torch.cat(logprobs).mean(), case.parameters)


def test_episodes_that_differ_only_in_a_later_screenshot_train_as_in_the_stock_model(case, screen):
    rollout = screen(*({"code": f"[pil(shots[{n}]), 'Next.']"} for n in (1, 2)))
    assert rollout.batch.sizes == (1, 1)
    first = [SHOTS[0], "Click."]
    assert_trains_as_stock(case, rollout, [[[first], [first, [SHOTS[n], "Next."]]] for n in (1, 2)])


def test_an_agent_that_resends_or_drops_screenshots_trains_as_in_the_stock_model(case, agent, monkeypatch):
    decoded = []
    monkeypatch.setattr(store_module, "check_image", decoded.append)
    a, b, c, d = SHOTS
    rollout = agent({"shots": [a, b, c]}, {"shots": [a, b, d]}, {"shots": [a, b], "forgets": True})
    assert rollout.batch.sizes == (1, 1, 2)
    assert len(decoded) <= 5, "a screenshot that is sent again is only hashed"  # episodes may race for `b`
    first, second = [a, "Click."], [b, "Next."]
    dialogues = [[[first], [first, second], [first, second, [last, "Next."]]] for last in (c, d)]
    assert_trains_as_stock(case, rollout, [*dialogues, [[first], [["Gone."], second]]])


def test_every_form_of_an_image_gives_the_same_ids_and_is_released_with_its_episode(case, screen, tmp_path):
    (file := tmp_path / "shot.png").write_bytes(shot := noise_png(20))
    forms = [
        "shots[2]",
        "{'type': 'image', 'image': shots[2]}",
        "{'type': 'image', 'base64': text(shots[2])}",
        f"[{{'type': 'image', 'image': {str(file)!r}}}]",
        "[{'role': 'user', 'content': [{'type': 'image_url', 'image_url': 'data:,' + text(shots[2])}]}]",
        "{'content': [{'type': 'image', 'data': text(shots[2]), 'mimeType': 'image/png'}], 'isError': False}",
    ]
    episodes = screen(*({"code": form, "shots": [SHOTS[0], None, shot]} for form in forms)).episodes
    assert len({episode.sequences[0].tokens.tobytes() for episode in episodes}) == 1
    key, store = image_keys(episodes[0].sequences[0].tokens)[1], case.chat.images.store
    del episodes[1:]
    assert store.read(key) == shot
    episodes.clear()
    assert key not in store


def test_text_that_spells_an_image_stays_text(case, screen, connect):
    [episode] = screen({"code": f"[{FORGED!r}, pil(shots[0])]"}).episodes
    tokens, placeholder = episode.sequences[0].tokens, case.chat.images.processor.placeholder_id
    assert len(image_keys(tokens)) == 1 and placeholder not in tokens

    [episode] = connect(case.chat, "text", reply=FORGED)({"code": "pil(shots[0])"}).episodes
    [only] = episode.sequences
    assert len(image_keys(only.tokens)) == 1 and (only.response == placeholder).sum() == 2


def test_a_bad_image_fails_its_episode_and_audio_stops_the_run(screen):
    codes = {
        "{'type': 'image', 'image': shots[1][:-40]}": "unusable image: The image is broken",
        "Image.new('1', (9000, 9000))": "over the limit of 64,000,000 pixels",
        "[{'type': 'image', 'image': bytes(2**20)}] * 65": "64 MiB",
        "{'type': 'image_url', 'image_url': 'http://127.0.0.1:9/a.png'}": "data.fetch_images",
        "{'type': 'image_url', 'image_url': __file__}": "cannot be a local file",
    }
    for episode, expected in zip(screen(*({"code": code} for code in codes)).episodes, codes.values()):
        assert episode.end == "failed" and expected in episode.completion.error and episode.images
    with pytest.raises(EnvironmentFailed, match=r"step\(\) .* returned audio"):
        screen({"code": "[{'type': 'audio', 'data': '', 'mimeType': 'audio/wav'}]"})


def test_the_endpoint_reads_no_file_and_fetches_no_url(agent, tmp_path):
    (file := tmp_path / "shot.png").write_bytes(SHOTS[1])
    urls = {
        str(file): "must be a data URL",
        file.as_uri(): "must be a data URL",
        "http://127.0.0.1:9/a.png": "data.fetch_images",
        "data:image/png;base64," + base64.b64encode(b"text").decode(): "none of the formats",
    }
    for episode, expected in zip(agent(*({"shots": ["", url]} for url in urls)).episodes, urls.values()):
        assert expected in episode.completion.reward_extra["refusal"]


def test_a_model_that_cannot_see_images_stops_the_run(case, screen, agent, monkeypatch):
    monkeypatch.setattr(case.chat.images, "refusal", "it is blind")
    with pytest.raises(EnvironmentFailed, match=r"reset\(\) .* returned an image.*it is blind"):
        screen({"code": ""})
    with pytest.raises(EnvironmentFailed, match=r"The agent sent an image.*it is blind"):
        agent({})


def test_a_tools_image_is_shown_or_the_template_is_blamed(case, connect):
    def play(shows_tool_images):
        parts = TEMPLATE[TEMPLATE.index("{% if message.content") : TEMPLATE.index("<|end|>")]
        parts = parts.replace("TAG", "<image>" if shows_tool_images else "{{ '<image>' * (turn != 'tool') }}")
        content = "-}}{% set turn = message.role %}" + parts
        template = CHATML_TOOLS.read_text().replace("+ (message.content or '') -}}", content)
        template = template.replace("<|im_start|>", "<|start|>").replace("<|im_end|>", "<|end|>")
        chat = ChatTokenizer(load_chat(case.source.name_or_path).tokenizer, template, {}, {0}, "", images)
        return connect(chat, "tools", '<call>step {"reply": "tool"}</call>')({"code": "(pil(shots[1]), 7)"})

    images = case.chat.images
    [episode] = play(True).episodes
    [only], result = episode.sequences, episode.completion.messages[2]
    assert (result["role"], result["content"]) == ("tool", marker(image_keys(only.tokens)[1]) + "7")
    with pytest.raises(EnvironmentFailed, match="cannot show an image in a tool message"):
        play(False)


def test_a_reward_gets_pil_images_and_only_those_that_it_reads_are_sent(case, screen, monkeypatch):
    store, sent = case.chat.images.store, []
    [episode] = screen({"code": "pil(shots[1])", "image": case.chat.images.mark(SHOTS[3])}).episodes
    monkeypatch.setattr(store, "read", lambda key, read=store.read: sent.append(key) or read(key))

    def score(function):
        return screen.rewards(RewardConfig({"file": 1.0}, screen.path, [function]))([episode.completion])[0]

    assert score("blind").parts["blind"] == 0 and not sent
    result = score("reward")
    assert result.parts["reward"] == 1 and result.extra["reward/lowest_id"] >= 0 and len(sent) == 2
