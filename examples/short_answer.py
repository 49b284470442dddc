def reward(completion, answer):
    """Give 0 to a wrong answer, and up to 1 to a right one: the fewer words, the more."""
    if answer.lower() not in completion.lower():
        return 0.0
    return len(answer.split()) / len(completion.split())
