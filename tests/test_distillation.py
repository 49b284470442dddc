"""The divergences to a teacher, against the oracle, however student and teacher are laid out."""

from functools import cache, partial

import pytest
import torch

from padless.batch import Batch
from padless.config import DistillLossConfig
from padless.divergence import Divergence
from padless.errors import UserError
from padless.kernels import fused_head
from padless.losses import divergence_loss, sampled_kl_loss, token_weights
from padless.model.vocabulary import resize_vocabulary
from padless.selftest import oracle
from tests.building import CUTS, assert_matches, awkward_batch, episode, gradients_of, learner, sequence
from tests.tiny import VOCABULARY, tiny_model

NAMES = ("reverse_kl", "forward_kl", "jsd")
BETA, TEMPERATURE = 0.3, 0.7
BATCH = awkward_batch(masks=True)
student_model = cache(tiny_model)


@cache
def teacher_model(name="qwen3"):
    return tiny_model(name, seed=1, hidden_size=48)


@cache
def teacher_learner(name="qwen3", layout="auto", plan="pieces"):
    return learner(teacher_model(name), layout, plan, TEMPERATURE)


@cache
def expected(name, student="llama", teacher="qwen3"):
    models = student_model(student), teacher_model(teacher)
    rows = [oracle.divergences(*models, each, name, BETA, TEMPERATURE) for each in BATCH.sequences]
    return torch.cat([oracle.supervised(*pair) for pair in zip(BATCH.sequences, rows)]).mean()


def update_of(student, teacher, name, batch=BATCH):
    against = Divergence.of(teacher, DistillLossConfig(name, BETA))
    return gradients_of(
        student, batch, divergence_loss, against=against, weights=token_weights(batch.loss_mask)
    )


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(fused_head.CHUNK_LOGITS, "cpu", 11 * VOCABULARY)
    monkeypatch.setitem(fused_head.BLOCK_LOGITS, "cpu", 4 * VOCABULARY)


@pytest.mark.parametrize(("layout", "plan"), [cut for cut in CUTS if cut[1] in ("budget", "pieces")])
def test_each_divergence_matches_the_reference_in_each_padding_mode(layout, plan):
    student = learner(model := student_model("llama"), layout, plan, TEMPERATURE)
    for name in NAMES:
        update = update_of(student, teacher_learner(), name)
        assert_matches(*update, expected(name), dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("student", "teacher"), [("capped", "alibi"), ("lfm2", "capped"), ("scaled", "qwen3_5")]
)
def test_student_and_teacher_each_keep_their_own_padding_mode_logit_scale_and_softcap(student, teacher):
    ours = learner(model := student_model(student), "auto", "pieces", TEMPERATURE)
    theirs = teacher_learner(teacher, plan="budget")
    assert (theirs.layout.name == "per_microbatch") == (teacher == "alibi")
    update = update_of(ours, theirs, "jsd")
    assert_matches(*update, expected("jsd", student, teacher), dict(model.named_parameters()))


def test_the_chunked_lm_head_is_optional_for_the_student_but_required_for_the_teacher():
    student = learner(model := student_model("llama"), "auto", "budget", TEMPERATURE)
    student.weights.module.head = None
    update = update_of(student, teacher_learner(), "reverse_kl")
    assert_matches(*update, expected("reverse_kl"), dict(model.named_parameters()))
    with pytest.raises(UserError, match="Use loss=sampled_kl"):
        Divergence.of(student, DistillLossConfig())


def test_an_episodes_divergence_covers_only_the_tokens_that_the_model_sampled():
    turns = [([5, 6, 7], [8, 9]), ([5, 6, 7, 8, 9, 20, 21], [10, 11, 12]), ([5, 6, 30], [13])]
    batch, student = Batch.of([[episode(*turns)]]), learner(student_model("llama"), "auto", 4, TEMPERATURE)
    scores = student.score(batch, against=Divergence.of(teacher_learner(), DistillLossConfig()))
    models = student_model("llama"), teacher_model()
    wanted = [
        oracle.divergences(*models, sequence(*turn), "reverse_kl", temperature=TEMPERATURE) for turn in turns
    ]
    torch.testing.assert_close(scores[0], torch.cat(wanted).float(), atol=1e-5, rtol=1e-4)


def test_distillation_never_computes_the_logits_of_all_tokens_at_once(monkeypatch):
    rows, linear = [], fused_head.matmul.linear

    def counting(inputs, weight, bias=None):
        rows.extend([len(inputs)] * (len(weight) == VOCABULARY))
        return linear(inputs, weight, bias)

    student = learner(student_model("llama"), "auto", "one", TEMPERATURE)
    teacher = teacher_learner()
    monkeypatch.setattr(fused_head.matmul, "linear", counting)
    update_of(student, teacher, "jsd")
    assert max(rows) == 11 < sum(rows) / 4


@pytest.mark.parametrize(("layout", "plan"), [("per_microbatch", "three"), ("shared_prefix", 100)])
def test_the_sampled_kl_loss_averages_to_the_exact_reverse_kl_and_its_gradient(layout, plan):
    """Every token is drawn once, from a uniform sampler, which the importance weight makes up for."""
    size, prompt = 24, [3, 4, 5]
    model, other = tiny_model(vocab_size=size), tiny_model(seed=1, vocab_size=size)
    batch = Batch.of([[sequence(prompt, [token]) for token in range(size)]])
    update = gradients_of(
        learner(model, layout, plan),
        batch,
        partial(sampled_kl_loss, cap=size),
        weights=token_weights(batch.loss_mask),
        teacher=learner(other, layout, plan).score(batch),
        sampled=torch.full((size, 1), 1 / size).log(),
    )
    wanted = oracle.divergences(model, other, batch.sequences[0], "reverse_kl").mean()
    assert_matches(*update, wanted, dict(model.named_parameters()))


def test_the_sampled_kl_loss_caps_its_importance_weight():
    student, teacher, sampled = (torch.tensor([[p]]).log() for p in (0.5, 0.25, 0.1))
    loss = sampled_kl_loss(student, 2.0, torch.ones(1, 1), teacher, sampled)
    assert loss.total.item() == pytest.approx(2 * torch.tensor(2.0).log().item())


@pytest.mark.parametrize("rows", [VOCABULARY - 10, VOCABULARY + 10])
def test_resizing_the_vocabulary_keeps_the_logits_of_the_remaining_tokens(rows):
    model, ids = tiny_model("qwen3"), torch.tensor([[1, 2, 3]])
    before = model(ids).logits
    resize_vocabulary(model, rows)
    after, common = model(ids).logits, min(rows, VOCABULARY)
    assert after.shape[-1] == rows
    torch.testing.assert_close(after[..., :common], before[..., :common])
    torch.testing.assert_close(after[..., common:], before.mean(-1, keepdim=True).expand(1, 3, rows - common))
