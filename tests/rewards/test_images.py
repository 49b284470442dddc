"""A judge and a reward model get a prompt's images, or stop the run."""

import base64
import io
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from padless.batch import Turn
from padless.config import RewardConfig
from padless.envs.run_context import RunContext
from padless.errors import UserError
from padless.rewards.base import describe_completion
from padless.rewards.combined import load_rewards
from padless.rewards.judge import JudgeServer
from padless.rewards.judge_prompt import NoVerdict
from tests.rewards.helpers import completion
from tests.tiny import tiny_model, tiny_tokenizer
from tests.tiny_vision import StockModel, load_chat, noise_png, save_tiny_vision

FILES = noise_png(0), noise_png(1)


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return RunContext(load_chat(save_tiny_vision(tmp_path_factory.mktemp("policy"))))


def about(context, file, text="Red"):
    """Return a completion of the prompt "Which?", whose row has an image column."""
    image, plain = context.images.mark(file), completion(text, "Which?")
    dialogue = {"prompt": [{"role": "user", "content": image + "Which?"}]}
    example = replace(plain.example, row={"image": image}, dialogue=dialogue)
    return replace(plain, example=example, turns=(Turn([5], []),))


def test_a_judge_is_sent_the_images_and_one_that_refuses_them_stops_the_run(context, monkeypatch):
    asked, is_blind = [], False

    async def ask(self, client, content):
        if is_blind and isinstance(content, list):
            raise NoVerdict("it answered 400", "not a multimodal model", 400)
        asked.append(content)
        return "1", False

    monkeypatch.setattr(JudgeServer, "ask", ask)
    config = RewardConfig({"judge": 1.0}, url="http://127.0.0.1:9/v1", model="grader", prompt="Is it good?")
    completions = [about(context, file) for file in FILES]
    load_rewards(config, context=context)(completions)
    for content, file in zip(asked[2:], FILES, strict=True):
        before, image, after = content
        sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
        assert sent.tobytes() == Image.open(io.BytesIO(file)).tobytes()
        assert "<user-" in before["text"] and after["text"].startswith("Which?")
    is_blind = True
    with pytest.raises(UserError, match="fails on a request with one: it answered 400"):
        load_rewards(config, context=context)(completions)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_reward_model_scores_as_in_transformers(context, tmp_path, family):
    stock = StockModel(folder := save_tiny_vision(tmp_path, family))
    config = stock.model.config
    config.num_labels = 1
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.model.load_state_dict(stock.model.model.state_dict())
    model.score.weight.data.normal_()
    model.save_pretrained(folder)

    def expected(file):
        inputs = stock.inputs([file, "Which?<|end|>\n<|start|>assistant\nRed"])
        extra = len(stock.processor.tokenizer.encode("<|start|>assistant\n"))  # the generation prompt
        length = inputs["input_ids"].shape
        return model(
            **{k: x[:, :-extra] if x.shape == length else x for k, x in inputs.items()}
        ).logits.item()

    rewards = load_rewards(RewardConfig({"model": 1.0}, name_or_path=str(folder)), context=context)
    spelled = about(context, FILES[1], stock.processor.image_token)
    scores = [s.total for s in rewards([*(about(context, file) for file in FILES), spelled])]
    with torch.no_grad():
        assert scores[:2] == pytest.approx(list(map(expected, FILES)), abs=1e-3)
    assert abs(scores[0] - scores[1]) > 0.01


def test_a_text_only_reward_model_does_not_score_blind(context, tmp_path):
    config = tiny_model().config
    config.num_labels = 1
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    settings, completions = (
        RewardConfig({"model": 1.0}, name_or_path=str(tmp_path)),
        [about(context, FILES[0])],
    )
    with pytest.raises(UserError, match=r"cannot see them.*reward\.input=completion"):
        load_rewards(settings, context=context)(completions)
    assert load_rewards(replace(settings, input="completion"), context=context)(completions)[0].total


def test_an_error_shows_no_marker(context):
    assert "'[image]Which?'" in describe_completion(completion("", context.images.mark(FILES[0]) + "Which?"))
