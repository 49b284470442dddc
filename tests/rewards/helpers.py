from padless.batch import Completion, Example


def completion(text, prompt="Question?", index=7, truncated=False, **row):
    return Completion(Example(index, (), prompt, row), text, [5, 6, 0], truncated)
