# No dataset: the environment's `reset` method writes each prompt. An epoch has `data.size` of them.
source: env
