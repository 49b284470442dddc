"""What each metric is called on the page, and the section that it is in. Unknown ones have a place too."""

from collections.abc import Iterable

SECTIONS = {
    "Learning": {
        "eval/reward": "Held-out reward",
        "reward/mean": "Training reward",
        "eval/accuracy": "Held-out accuracy",
        "train/accuracy": "Training accuracy",
        "eval/loss": "Held-out loss",
        "train/loss": "Training loss",
        "eval/margin": "Held-out margin",
        "train/margin": "Training margin",
        "eval/desirable_reward": "Held-out reward of desirable replies",
        "train/desirable_reward": "Reward of desirable replies",
        "eval/undesirable_reward": "Held-out reward of undesirable replies",
        "train/undesirable_reward": "Reward of undesirable replies",
        "train/kl": "KL to the starting model",
        "rollout/entropy": "Entropy",
        "rollout/length": "Completion length",
        "rollout/truncated": "Share cut off",
        "train/grad_norm": "Gradient norm",
        "train/clip_fraction": "Clip fraction",
        "train/lr": "Learning rate",
        "rollout/equal_groups": "Groups with equal rewards",
        "rollout/unscored": "Share that no reward graded",
        "rollout/staleness": "Staleness, in steps",
        "rollout/logprob_gap": "Sampler's log-prob gap",
        "train/aux_loss": "Load-balancing loss",
    },
    "Evaluation sets": {},
    "Data mix": {},
    "Parts of the reward": {"reward/env": "Reward from the environment"},
    "Episodes": {
        "rollout/turns": "Turns",
        "eval/turns": "Held-out turns",
        "env/tool_calls": "Tool calls",
        "eval/tool_calls": "Held-out tool calls",
        "env/tool_errors": "Tool errors",
        "eval/tool_errors": "Held-out tool errors",
        "rollout/cut_off": "Ended by a cut-off turn",
        "eval/cut_off": "Held out, ended by a cut-off turn",
        "rollout/out_of_turns": "Out of turns",
        "eval/out_of_turns": "Held out, out of turns",
        "rollout/out_of_room": "Out of room",
        "eval/out_of_room": "Held out, out of room",
        "rollout/dropped": "Dropped as too long",
        "eval/dropped": "Held out, dropped as too long",
    },
    "Held-out completions": {
        "eval/entropy": "Held-out entropy",
        "eval/length": "Held-out completion length",
        "eval/truncated": "Held-out share cut off",
        "eval/unscored": "Held-out share that no reward graded",
    },
    "Critic": {},
    "Other metrics": {},
    "Padding": {
        "padding/ratio": "Padding ratio",
        "padding/computed_tokens": "Positions computed",
        "padding/real_tokens": "Real tokens",
        "padding/distinct_tokens": "Distinct tokens",
        "padding/pad_tokens": "Pad positions",
        "padding/shared_tokens": "Tokens shared",
        "padding/skipped_tokens": "Tokens skipped",
        "padding/repeated_tokens": "Positions run forward twice",
        "padding/global_ratio": "Padding ratio under padding=global",
        "padding/global_tokens": "Positions under padding=global",
        "padding/imbalance": "Busiest rank over the mean",
    },
    "Speed": {
        "perf/tokens_per_s": "Real tokens a second",
        "time/step": "Seconds a step",
        "perf/peak_memory_gib": "Peak memory, GiB",
        "perf/worker_memory_gib": "Peak memory of environments and rewards, GiB",
        "time/environment": "Seconds in the environment",
    },
}
COST_SECTIONS = ("Padding", "Speed")
TITLES = {key: title for titles in SECTIONS.values() for key, title in titles.items()}
PREFIXES = {
    "eval/pass@": "Learning",
    "eval/reward_": "Parts of the reward",
    "reward/": "Parts of the reward",
    "mix/": "Data mix",
    "critic/": "Critic",
    "padding/": "Padding",
    "time/": "Speed",
    "perf/": "Speed",
}
SHARES = {"accuracy", "share", "truncated", "cut_off", "out_of_turns", "out_of_room", "equal_groups"}
SHARES |= {"clip_fraction", "ratio", "global_ratio", "unscored", "dropped"}


def group_by_section(keys: Iterable[str]) -> dict[str, list[str]]:
    """One figure's evaluation sets, or its sources, stand side by side."""
    known = {key: place for place, key in enumerate(TITLES)}

    def order(key: str) -> tuple[int, str, str]:
        figure = f"eval/{key.rpartition('/')[2]}" if _set_of(key) else key
        return known.get(figure, len(known)), key.rpartition("/")[2], key

    sections: dict[str, list[str]] = {name: [] for name in SECTIONS}
    for key in sorted(keys, key=order):
        sections[_section_of(key)].append(key)
    return sections


def metric_title(key: str) -> str:
    """The key itself, where there is no better name."""
    figure = key.rpartition("/")[2]
    if name := _set_of(key):
        return f"{TITLES.get(f'eval/{figure}', f'Held-out {figure}')} on {name}"
    if key.startswith("mix/") and key.count("/") > 1:
        return f"{figure.capitalize()} of {key.removeprefix('mix/').rpartition('/')[0]}"
    return TITLES.get(key, key)


def is_share(key: str) -> bool:
    figure = key.rpartition("/")[2]
    return figure in SHARES or figure.startswith("pass@")


def _set_of(key: str) -> str:
    """`eval/reward_<function>/<key>` is a part of the reward, not a set."""
    first, *rest = key.split("/")
    return rest[0] if first == "eval" and len(rest) > 1 and not rest[0].startswith("reward_") else ""


def _section_of(key: str) -> str:
    if _set_of(key):
        return "Evaluation sets"
    listed = [name for name, titles in SECTIONS.items() if key in titles]
    return [*listed, *(name for start, name in PREFIXES.items() if key.startswith(start)), "Other metrics"][0]
