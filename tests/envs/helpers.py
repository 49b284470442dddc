from padless.batch import Example, Reply, ToolCall

PATIENCE = 60  # so that a hang is a failure


def example(prompt="Play.", **row):
    return Example(7, (), prompt, row)


def started(environments, **row):
    handle, opening = environments.reset(example(**row), 0)
    opening.result(PATIENCE)
    return handle


def say(environments, handle, text):
    return environments.step(handle, Reply(text)).result(PATIENCE)


def calling(*calls):
    """Each is a name and its arguments, and perhaps an error."""
    return Reply("", tuple(ToolCall(f"call{number}", *call) for number, call in enumerate(calls)))


def results(environments, handle, *calls):
    outcome = environments.step(handle, calling(*calls)).result(PATIENCE)
    return [message["content"] for message in outcome.messages]
