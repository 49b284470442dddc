"""The benchmarks' reward: a completion's length. It varies within a group, so padless can skip no group."""


def reward(prompt: object, completion: str) -> float:
    return float(len(completion))
