# `f1` on `data=cities` and, except in distillation, under `eval_only`. On other data it is no reward, so GRPO
# and PPO need you to choose one. With an environment it adds nothing to the environment's reward.
weights:
  f1: ${default:null,{cities:1.0}}
