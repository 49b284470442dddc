"""The process in which users' rewards and environments run.

`client`, `process`, `memory`, `context` and `source` are the trainer's. The rest runs in the worker, and
imports the standard library alone: torch would take seconds.
"""
