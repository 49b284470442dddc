"""Differs inside a group, so that padless wins nothing by skipping groups."""


def reward(prompt: object, completion: str) -> float:
    return float(len(completion))
