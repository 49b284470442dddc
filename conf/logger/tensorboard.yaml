# TensorBoard's events, beside metrics.jsonl. Needs padless[tensorboard].
name: tensorboard
