"""Chat templates: turning messages into token ids and loss masks, and sampled ids back into messages.

`tokenizer.py` pairs a tokenizer with its template, and `loss_mask.py` decides which tokens are trained on.
For multi-turn RL, `transcript.py` keeps an episode's messages and ids in step, and `reply_format.py` and
`tool_calls.py` parse what the model wrote.
"""
