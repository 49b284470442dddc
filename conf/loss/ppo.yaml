# For ppo.py: PPO (arXiv 1707.06347), with a critic and a KL penalty in each token's reward.
clip_low: 0.2
clip_high: 0.2
reduction: token_mean
beta: 0.02  # the weight of the per-token KL penalty
gamma: 1.0
gae_lambda: 0.95
value_clip: 0.2
critic_lr: ${optimizer.lr}
missing_eos_penalty: ${default:1.0,{cities:0.0,drawers:0.0,calculator:0.0,shapes:0.0}}
critic_warmup_steps: ${default:null,{cities:0,drawers:0,calculator:0,shapes:0}}
