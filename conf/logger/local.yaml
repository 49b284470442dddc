# metrics.jsonl in the run's folder, and nothing else.
name: local
