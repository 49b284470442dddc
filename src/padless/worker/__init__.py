"""The worker: a subprocess in which users' reward functions and environments run.

A separate process lets the trainer enforce timeouts, survive a crash in user code, and go on generating while
that code runs. `client` and `process` are the trainer's side. The other modules run in the worker and import
only the standard library, because importing torch would add seconds to its start.
"""
