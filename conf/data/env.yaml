# `data.size` rows with an empty prompt, for an environment whose `reset` returns the task.
source: env
