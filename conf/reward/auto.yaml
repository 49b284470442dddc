# The default. It means `reward=f1` with `data=cities`, and also with `eval_only=true` outside distillation.
# Otherwise it means no reward, so GRPO and PPO need you to choose one, unless an environment gives the
# reward.
weights:
  f1: ${default:0.0,{cities:1.0}}
