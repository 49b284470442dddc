# Write metrics only to `metrics.jsonl` in the run's folder.
name: local
