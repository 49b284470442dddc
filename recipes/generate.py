"""Write a model's completions or episodes for a dataset to a JSONL file.

Each row gets rollout.group_size samples. No reward is needed. With one, keep=best writes only each row's best
sample, and sft.py trains on the file as it is. After a stop or a kill, the same command goes on.

    padless generate data=file data.path=prompts.jsonl model.name_or_path=Qwen/Qwen3-0.6B output=replies.jsonl
    padless generate data=gsm8k rollout.group_size=8 keep=best output=best.jsonl
    padless launch --nproc 8 generate env=tools env.path=my_tools.py output=episodes.jsonl
"""

from typing import Any

from padless.config import GenerateConfig
from padless.run import Run, recipe


def best(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Choose one of a row's finished, graded samples. Of equally good ones, the first wins."""
    return [max(samples, key=lambda sample: (sample["reward"], sample["end"] == "done"))]


@recipe(GenerateConfig, config="generate", reads="prompts", from_rewards=False)
def main(cfg: GenerateConfig, run: Run) -> None:
    run.write_samples(choose=best if cfg.keep == "best" else list)


if __name__ == "__main__":
    main()
