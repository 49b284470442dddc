"""A moving reference scores as a model with the averaged weights does, and resumes exactly."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from padless.batch import Batch
from padless.checkpoints.load import read_tensors
from padless.config import DistillLossConfig
from padless.divergence import Divergence
from padless.errors import UserError
from tests.recipes.lab import saved
from tests.recipes.test_run_state import open_run, train_on

FAST = ["optimizer.lr=3e-2", "eval.max_examples=0"]


def plain_logprobs(folder, weights, example):
    """Sum an example's log-probs with transformers, under `weights` or with their LoRA factors merged in."""
    model, sequence = AutoModelForCausalLM.from_pretrained(folder), example.sequences[0]
    tensors = model.state_dict()
    for name, weight in weights.items():
        name = name.removeprefix("model.")
        if "lora_A" in name:  # the test's alpha equals its rank
            tensors[name.replace("lora_A.default.", "")] += (
                weights[f"model.{name.replace('_A', '_B')}"] @ weight
            )
        elif "lora_B" not in name:
            tensors[name].copy_(weight)
    tokens = torch.tensor(sequence.tokens).long()
    logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    return logprobs[sequence.prompt_length - 1 :][Batch.of_examples([example]).loss_mask[0]].sum().item()


@pytest.mark.parametrize("lora", [[], ["lora=default", "lora.rank=4", "lora.alpha=4", "lora.tokens=[]"]])
def test_it_scores_with_the_average_and_leaves_the_policy_alone(lora, lab, tmp_path):
    with open_run(lab, tmp_path / "run", *FAST, *lora) as run:
        reference, masters = run.models.moving_reference(), run.policy.weights.masters
        cached, example = run.remembered("reference", reference), run.dataset[3]
        average = {name: master.detach().clone() for name, master in masters.items()}
        with pytest.raises(UserError, match="inside the loop"):
            reference.follow()

        scores, divergence = [], Divergence.of(reference, DistillLossConfig(name="forward_kl"))
        for step, rate in zip(run.steps(), (0, 0.25, 1, 0.5)):
            train_on(run, step)
            trained = {name: master.detach().clone() for name, master in masters.items()}
            average = {name: (1 - rate) * average[name] + rate * trained[name] for name in average}
            reference.follow(rate)
            scores.append(cached([example]).item())
            assert scores[-1] == pytest.approx(plain_logprobs(lab.model, average, example), abs=1e-3)
            kl = run.policy.score(Batch.of_examples([example]), against=divergence).max()
            assert kl < 1e-4 if rate == 1 else kl > 1e-2
            torch.testing.assert_close(dict(masters), trained, rtol=0, atol=0)
        assert torch.tensor(scores).diff().abs().min() > 0.1


def test_small_moves_add_up_in_bf16_and_an_unfinished_steps_move_is_not_saved(lab, tmp_path):
    settings, name = [*FAST, "train.precision=bf16"], "model.model.norm.weight"  # all 1 at the start
    with pytest.raises(KeyError), open_run(lab, tmp_path / "run", *settings) as run:
        reference = run.models.moving_reference()
        for step in run.steps():
            if step.number == 1:
                train_on(run, step)
            for _ in range(100):
                reference.follow(0.005)  # by 1.5e-4, where bf16's values are 4e-3 apart
            if step.number == 2:
                scores = reference.score(batch := Batch.of_examples([run.dataset[0]]))
            if step.number == 3:
                raise KeyError
    assert saved(tmp_path / "run") == ["step_000002"]
    stored = read_tensors(tmp_path / "run/checkpoints/step_000002")
    moved, trained = stored[f"reference_1/weight/{name}"] - 1, stored[f"policy/weight/{name}"] - 1
    assert trained.abs().max() > 0.02
    torch.testing.assert_close(moved, (1 - 0.995**200) * trained, rtol=0, atol=1e-4)

    with open_run(lab, tmp_path / "run", *settings) as run:
        reference = run.models.moving_reference()
        for _ in run.steps():
            assert reference.score(batch).equal(scores)


def test_a_branch_may_gain_or_lose_a_moving_reference(lab, tmp_path):
    origin, scores = [], []
    for steps, moves in ((1, False), (2, True), (3, False)):
        with open_run(lab, tmp_path / str(steps), *FAST, f"train.max_steps={steps}", *origin) as run:
            reference = run.models.moving_reference() if moves else run.models.reference()
            cached = run.remembered("reference", reference)
            for step in run.steps():
                scores.append(cached([run.dataset[0]]).item())
                train_on(run, step)
                if moves:
                    reference.follow()
                    assert cached([run.dataset[0]]).item() != scores[0]
        origin = [f"checkpoint.branch={tmp_path / str(steps)}"]
    assert scores == [scores[0]] * 3  # each begins with the starting model
