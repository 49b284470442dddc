"""On-policy distillation (Agarwal et al. 2023, arXiv 2306.13649): a teacher grades the student's samples.

    loss = mean over the sampled tokens' positions of D(teacher, student)

    loss=reverse_kl   KL(student || teacher), over the whole vocabulary
    loss=forward_kl   KL(teacher || student)
    loss=jsd          beta KL(teacher || m) + (1 - beta) KL(student || m),
                      where m = beta teacher + (1 - beta) student
    loss=sampled_kl   the reverse KL, estimated from the sampled token alone

Unlike the paper, a run does not mix data: it trains only on the student's samples or, with on_policy=false,
only on the dataset's replies. Both models' logits are divided by the sampling temperature. A reward, if one
is configured, is logged but not trained on.

    python recipes/distill.py data=file data.path=prompts.jsonl teacher.name_or_path=<a larger model>
    python recipes/distill.py on_policy=false loss=forward_kl
"""

from dataclasses import dataclass, field
from functools import partial

from padless.batch import Batch, Kind
from padless.config import DistillLossConfig, RunConfig, TeacherConfig, setting
from padless.divergence import Divergence
from padless.errors import UserError
from padless.losses import Mean, divergence_loss, sampled_kl_loss, token_weights
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    loss: DistillLossConfig = field(default_factory=DistillLossConfig)
    on_policy: bool = setting(
        True, help="Train on the student's own samples. false trains on the data's replies."
    )

    def check(self) -> None:
        super().check()
        if self.loss.name == "sampled_kl" and not self.on_policy:
            raise UserError("loss=sampled_kl needs the student's own samples, and so on_policy=true.")

    def reads(self) -> Kind:
        return "prompts" if self.on_policy else "replies"


@recipe(Config, config="distill", reads=Config.reads, from_rewards=False)
def main(cfg: Config, run: Run) -> None:
    student, teacher = run.policy, run.models.teacher(cfg.teacher)
    divergence = None if cfg.loss.name == "sampled_kl" else Divergence.of(teacher, cfg.loss)

    def evaluate(batch: Batch) -> dict[str, Mean]:
        if divergence:
            return {"loss": Mean.of(student.score(batch, against=divergence), batch.loss_mask)}
        return {"loss": Mean.of(student.score(batch) - teacher.score(batch), batch.loss_mask)}

    for step in run.steps(evaluate_batch=evaluate):
        if cfg.on_policy:
            rollout = run.rollout(step)
            run.reward(step, rollout)  # only to log the lengths, the samples and any reward
        batch = rollout.batch if cfg.on_policy else Batch.of_examples(step.examples)
        mask = batch.loss_mask
        idle = ~mask.any(-1)
        teacher_logprobs = None if divergence else teacher.score(batch, skip=idle)  # [N, R]

        for rows in step.updates(batch):
            minibatch, weights = batch.select(rows), token_weights(mask[rows], cfg.loss.reduction)
            if teacher_logprobs is None:
                # With `against=`, the loss receives each token's divergence in place of its log-prob.
                update = student.update(
                    minibatch, divergence_loss, skip=idle[rows], against=divergence, weights=weights
                )
            else:
                update = student.update(
                    minibatch,
                    partial(sampled_kl_loss, cap=cfg.loss.importance_cap),
                    skip=idle[rows],
                    weights=weights,
                    teacher=teacher_logprobs[rows],
                    sampled=rollout.logprobs[rows],
                )
            step.log_update(update)


if __name__ == "__main__":
    main()
