"""The worker: a subprocess that runs users' reward functions, environments and agents. It is no GPU worker.

A separate process lets the trainer enforce timeouts, survive a crash in user code, and go on generating while
that code runs. `client.py` is the trainer's side, and `server.py` the worker's. Every module but the client
imports only the standard library, and for agents psutil, because importing torch would add seconds to the
worker's start.
"""
