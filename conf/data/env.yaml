# `size` rows with an empty prompt, for an environment whose `reset` gives the task.
source: env
