"""The engine that generates on vLLM servers. It talks to them over HTTP, and never imports vLLM.

`engine.py` combines the HTTP `client`, `sampling` and `weight_sync`. `server_command.py` and `supervisor.py`
start a server for `padless serve` and `padless launch --vllm-gpus`.
"""
