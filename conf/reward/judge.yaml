# A language model's verdict, from an OpenAI-compatible server. Set `reward.url`, `reward.model` and
# `reward.prompt`.
weights:
  judge: 1.0
