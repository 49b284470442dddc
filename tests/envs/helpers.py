from padless.batch import Example, Reply, ToolCall

PATIENCE = 60  # seconds to wait for a future, so that a hang fails the test


def example(prompt="Play.", **row):
    return Example(7, (), prompt, row)


def started(environments, **row):
    """Start an episode, and return its handle."""
    handle, opening = environments.reset(example(**row), 0)
    opening.result(PATIENCE)
    return handle


def say(environments, handle, text):
    return environments.step(handle, Reply(text)).result(PATIENCE)


def calling(*calls):
    """Return a reply with these tool calls. Each is (name, arguments) or (name, arguments, parse error)."""
    return Reply("", tuple(ToolCall(f"call{number}", *call) for number, call in enumerate(calls)))


def results(environments, handle, *calls):
    """Run the tool calls as one reply, and return the text of each result."""
    outcome = environments.step(handle, calling(*calls)).result(PATIENCE)
    return [message["content"] for message in outcome.messages]
