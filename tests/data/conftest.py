from tests.data.fixtures import chat, load

__all__ = ["chat", "load"]
