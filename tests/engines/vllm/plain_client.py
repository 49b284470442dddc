"""Plain HTTP to a vLLM server, with nothing of padless in between."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

PROMPT = [1, 40, 41, 42, 43]
SAMPLING = {
    "prompt": PROMPT,
    "max_tokens": 8,
    "seed": 0,
    "ignore_eos": True,
    "logprobs": 0,
    "return_token_ids": True,
    "return_weight_versions": True,
}


class PlainClient:
    def __init__(self, url, headers=None):
        self.address, self.headers = urlsplit(url).netloc, headers or {}

    def open(self, path, body=None, method="POST"):
        connection = HTTPConnection(self.address, timeout=60)
        headers = {"Content-Type": "application/json", "Connection": "close"} | self.headers
        connection.request(method, path, json.dumps(body) if body else None, headers)
        return connection.getresponse()

    def send(self, path, body=None, method="POST"):
        """Send a request, and return the response's status and text."""
        with closing(self.open(path, body, method)) as response:
            return response.status, response.read().decode()

    def post(self, path, **body):
        status, text = self.send(path, body)
        assert status == 200, text
        return json.loads(text) if text.startswith("{") else text

    def get(self, path):
        status, text = self.send(path, method="GET")
        assert status == 200, text
        return json.loads(text)

    def complete(self, **changes):
        return self.post("/v1/completions", **SAMPLING | changes)["choices"][0]

    def status_of(self, **changes):
        return self.send("/v1/completions", SAMPLING | changes)[0]

    def stream(self, **changes):
        """Start a streamed completion, and return once the server has sent its headers."""
        response = self.open("/v1/completions", SAMPLING | {"stream": True} | changes)
        assert response.status == 200, response.read()
        return events(response)

    def reload(self, folder):
        self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})

    def load_adapter(self, folder, name="policy"):
        self.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder), load_inplace=True)

    def loads_adapters(self):
        return "absent" in self.send("/v1/unload_lora_adapter", {"lora_name": "absent"})[1]

    def restore(self, folder):
        self.post("/pause?mode=abort")
        for adapter in self.get("/v1/models")["data"]:
            if adapter["parent"]:
                self.post("/v1/unload_lora_adapter", lora_name=adapter["id"])
        self.reload(folder)
        self.post("/update_weight_version", new_version="default")
        self.post("/resume")


def events(response):
    """Yield the choice of each server-sent event, or its error."""
    with closing(response):
        for line in response:
            if line == b"data: [DONE]\n":
                return
            if line.strip():
                event = json.loads(line.removeprefix(b"data: "))
                yield event["choices"][0] if "choices" in event else event
    raise ConnectionError("The stream ended before [DONE].")


def joined(chunks):
    """Return a stream's last chunk, with the ids and log-probs of all its chunks."""
    chunks = list(chunks)
    ids = [token for chunk in chunks for token in chunk["token_ids"]]
    logprobs = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
    return chunks[-1] | {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}
