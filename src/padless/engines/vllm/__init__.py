"""The engine that generates on vLLM servers. It talks to them over HTTP, and never imports vLLM.

`engine.py` samples through the HTTP `client`, and sends weights through `weight_sync`, by way of
`weight_folders` or `nccl`. `server_command.py` builds the command that starts a server.
"""
