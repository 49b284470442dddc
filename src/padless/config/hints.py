"""Hints for a mistyped config key: its nearest spelling, or padless's name for a key of TRL's or verl's.

The foreign names are only hints in an error message. They are never accepted as aliases.
"""

import difflib
from collections.abc import Collection, Iterable

# For each padless setting, the names that TRL and verl give it, separated by spaces. TRL's are the fields of
# its trainers' configs, of `TrainingArguments` and of its scripts. verl's omit `actor_rollout_ref.`.
EQUIVALENTS: dict[str, tuple[str, str]] = {
    "seed": ("", "trainer.seed"),
    "eval_only": ("", "trainer.val_only"),
    "hydra.run.dir": ("output_dir", "trainer.default_local_dir"),
    "model.name_or_path": ("model_name_or_path", "model.path model.lora_adapter_path"),
    "model.revision": ("model_revision", ""),
    "model.trust_remote_code": ("trust_remote_code", "data.trust_remote_code"),
    "model.quantize=nf4": ("load_in_4bit bnb_4bit_quant_type", ""),
    "model.router_aux_loss_coef": ("router_aux_loss_coef", ""),
    "teacher.name_or_path": ("teacher_model teacher_model_name_or_path", ""),
    "lora=default": ("use_peft peft_config", ""),
    "lora=default lora.rank": ("lora_r", "model.lora_rank"),
    "lora=default lora.alpha": ("lora_alpha", "model.lora_alpha"),
    "lora=default lora.use_dora": ("use_dora", ""),
    "lora=default lora.use_rslora": ("use_rslora", ""),
    "lora=default lora.target_modules": ("lora_target_modules", "model.target_modules"),
    "lora=default lora.modules_to_save": ("lora_modules_to_save", ""),
    "data=file data.path": ("train_dataset", "data.train_files"),
    "data=file data.eval_path": ("eval_dataset", "data.val_files"),
    "data=hub data.name": ("dataset_name", ""),
    "data.subset": ("dataset_config", ""),
    "data.streaming": ("dataset_streaming", ""),
    "data.split": ("dataset_train_split", ""),
    "data.eval_split": ("dataset_test_split", ""),
    "data.columns.prompt": ("", "data.prompt_key"),
    "data.columns.text": ("dataset_text_field", ""),
    "data.max_length": ("max_length max_seq_length", "rollout.max_model_len"),
    "data.chat_template": ("chat_template_path", "model.custom_chat_template"),
    "data.template_kwargs": ("chat_template_kwargs", "data.apply_chat_template_kwargs"),
    "sampler": ("train_sampling_strategy shuffle_dataset", "data.shuffle"),
    "sampler=bucketed": ("group_by_length", ""),
    "sampler.seed": ("data_seed", "data.seed"),
    "padding=packed": ("padding_free", "model.use_remove_padding"),
    "microbatch=fixed microbatch.size": ("", "actor.ppo_micro_batch_size_per_gpu"),
    "microbatch=tokens": ("auto_find_batch_size", "actor.use_dynamic_bsz"),
    "microbatch.max_tokens": ("", "actor.ppo_max_token_len_per_gpu"),
    "train.batch_size": ("", "data.train_batch_size"),
    "train.max_steps": ("max_steps", "trainer.total_training_steps"),
    "train.epochs": ("num_train_epochs", "trainer.total_epochs"),
    "train.update_epochs": ("num_iterations num_ppo_epochs", "actor.ppo_epochs"),
    "train.minibatches": ("num_mini_batches", ""),
    "train.precision": ("bf16 fp16 dtype", "rollout.dtype"),
    "train.max_grad_norm": ("max_grad_norm", "actor.grad_clip actor.optim.clip_grad"),
    "train.gradient_checkpointing": (
        "gradient_checkpointing activation_checkpointing",
        "model.enable_gradient_checkpointing",
    ),
    "train.compile": ("torch_compile", "actor.use_torch_compile"),
    "optimizer": ("optim", "actor.optim.optimizer"),
    "optimizer._target_": ("optimizer_cls_and_kwargs", "actor.optim.optimizer_impl"),
    "optimizer.lr": ("learning_rate", "actor.optim.lr"),
    "optimizer.beta1": ("adam_beta1", "actor.optim.betas"),
    "optimizer.beta2": ("adam_beta2", ""),
    "optimizer.eps": ("adam_epsilon", ""),
    "optimizer.weight_decay": ("weight_decay", "actor.optim.weight_decay"),
    "scheduler": ("lr_scheduler_type", "actor.optim.lr_scheduler_type actor.optim.warmup_style"),
    "scheduler.warmup_steps": ("", "actor.optim.lr_warmup_steps"),
    "scheduler.warmup_ratio": ("warmup_ratio", "actor.optim.lr_warmup_steps_ratio"),  # in older TRL
    "scheduler.final_fraction": ("lr_scheduler_kwargs", "actor.optim.min_lr_ratio"),
    "rollout.group_size": ("num_generations", "rollout.n"),
    "rollout.temperature": ("temperature", "rollout.temperature"),
    "rollout.max_new_tokens": (
        "max_completion_length response_length",
        "data.max_response_length rollout.response_length",
    ),
    "engine=vllm": ("use_vllm vllm_mode", "rollout.name"),
    "engine=vllm engine.url": ("vllm_server_base_url vllm_server_host vllm_server_port", ""),
    "engine=vllm engine.timeout": ("vllm_server_timeout", ""),
    "engine=vllm engine.max_staleness": ("max_staleness", ""),
    "env=tools env.path": ("environment_factory tools", "rollout.multi_turn.tool_config_path"),
    "env": ("", "rollout.multi_turn.enable"),
    "env.max_turns": ("max_tool_calling_iterations", "rollout.multi_turn.max_assistant_turns"),
    "reward=file reward.path": ("", "custom_reward_function.path"),
    "reward=file reward.functions": ("reward_funcs", "custom_reward_function.name"),
    "reward=model reward.name_or_path": ("reward_model_name_or_path", "reward_model.model.path"),
    "reward=model": ("", "reward_model.enable"),
    "reward.weights": ("reward_weights", ""),
    "loss": ("loss_type", "actor.policy_loss.loss_mode"),
    "loss.beta": (
        "beta kl_coef",
        "actor.kl_loss_coef actor.use_kl_loss algorithm.kl_ctrl.kl_coef algorithm.use_kl_in_reward",
    ),
    "loss.clip_low": ("epsilon", "actor.clip_ratio actor.clip_ratio_low"),
    "loss.clip_high": ("epsilon_high", "actor.clip_ratio_high"),
    "loss.reduction": ("", "actor.loss_agg_mode"),
    "loss.ratio": ("importance_sampling_level", ""),
    "loss.scale_by_std": ("scale_rewards", "algorithm.norm_adv_by_std_in_grpo"),
    "loss.entropy_coef": ("entropy_coef", "actor.entropy_coeff"),
    "loss.top_entropy_quantile": ("top_entropy_quantile", ""),
    "loss.mask_truncated": ("mask_truncated_completions", ""),
    "loss.importance_cap": (
        "vllm_importance_sampling_correction vllm_importance_sampling_cap vllm_importance_sampling_clip_max",
        "algorithm.rollout_correction.rollout_is_threshold",
    ),
    "loss.label_smoothing": ("label_smoothing", ""),
    "loss.simpo_gamma": ("simpo_gamma", ""),
    "loss.sft_weight": ("loss_weights cpo_alpha rpo_alpha", ""),
    "loss.center": ("center_rewards_coefficient", ""),
    "loss.desirable_weight": ("desirable_weight", ""),
    "loss.undesirable_weight": ("undesirable_weight", ""),
    "loss.gamma": ("gamma", "algorithm.gamma"),
    "loss.gae_lambda": ("lam", "algorithm.lam"),
    "loss.value_clip": ("cliprange_value", "critic.cliprange_value"),
    "loss.critic_lr": ("", "critic.optim.lr"),
    "loss.critic_warmup_steps": ("", "trainer.critic_warmup"),
    "eval.every": ("eval_steps eval_strategy", "trainer.test_freq"),
    "eval.samples": ("num_generations_eval", "rollout.val_kwargs.n"),
    "eval.temperature": ("", "rollout.val_kwargs.temperature"),
    "eval.top_k": ("", "rollout.val_kwargs.top_k"),
    "eval.top_p": ("", "rollout.val_kwargs.top_p"),
    "eval.max_examples": ("", "data.val_max_samples"),
    "checkpoint.every": ("save_steps save_strategy", "trainer.save_freq"),
    "checkpoint.keep": ("save_total_limit", "trainer.max_actor_ckpt_to_keep"),
    "checkpoint.best": ("metric_for_best_model load_best_model_at_end", ""),
    "checkpoint.resume": ("resume_from_checkpoint", "trainer.resume_mode trainer.resume_from_path"),
    "distributed": ("fsdp fsdp_config deepspeed", "actor.strategy"),
    "distributed=hsdp distributed.shard_size": ("", "actor.fsdp_config.fsdp_size"),
    "distributed.cpu_offload": ("", "actor.fsdp_config.param_offload actor.fsdp_config.optimizer_offload"),
    "logger": ("report_to", "trainer.logger"),
    "logger=wandb logger.project": ("project", "trainer.project_name"),
    "logger=wandb logger.run_name": ("run_name", "trainer.experiment_name"),
}
# Advice for names of TRL's and verl's that no single padless key replaces.
ADVICE: dict[str, str] = {
    "Set train.batch_size, which is the whole step on all ranks. There is no gradient accumulation to set; "
    "to save memory, lower microbatch.max_tokens.": (
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size"
    ),
    "Set scheduler.warmup_steps, or scheduler.warmup_ratio for a fraction of the run.": "warmup_steps",
    "Set train.minibatches, the number of optimizer updates in a step.": (
        "steps_per_generation actor.ppo_mini_batch_size"
    ),
    "Evaluation and scoring are cut up by microbatch.max_tokens, as training is.": (
        "per_device_eval_batch_size rollout.log_prob_micro_batch_size_per_gpu "
        "ref.log_prob_micro_batch_size_per_gpu"
    ),
    "A prompt may have data.max_length minus rollout.max_new_tokens tokens.": (
        "max_prompt_length data.max_prompt_length"
    ),
    "Rows longer than data.max_length are always dropped, never truncated.": (
        "truncation_mode data.truncation data.filter_overlong_prompts"
    ),
    "The default, padding=auto, already packs sequences, and never mixes or cuts them.": (
        "packing packing_strategy eval_packing"
    ),
    "Choose the data with data=file data.path, or with data=hub data.name.": "dataset",
    "Only the replies are trained on, always.": "completion_only_loss assistant_only_loss",
    "Training always samples from the whole distribution. For evaluation, set eval.top_k or eval.top_p.": (
        "top_k top_p rollout.top_k rollout.top_p"
    ),
    "padless has no min-p sampling. Evaluation and `padless generate` have top_k and top_p.": "min_p",
    "Every step is logged, and its completions are written to the run's folder.": (
        "logging_steps logging_strategy log_completions"
    ),
    "The kernels are chosen automatically.": "attn_implementation use_liger_kernel model.use_liger",
    "The recipe is the algorithm: run `padless grpo` or `padless ppo`.": "algorithm.adv_estimator",
    "Start several processes with `padless launch --nproc N`.": "trainer.n_gpus_per_node trainer.nnodes",
    "Give vLLM's own flags to `padless serve`, after `--`.": (
        "vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_max_model_length "
        "rollout.gpu_memory_utilization rollout.tensor_model_parallel_size"
    ),
    "Upload a finished model with `padless export <run>/model --push <name>`.": "push_to_hub hub_model_id",
    "LoRA is trained without dropout.": "lora_dropout",
}
VERL_PREFIX = "actor_rollout_ref."


def suggest_key(wrong: str, keys: Collection[str], recipes_of_key: dict[str, list[str]]) -> str:
    """Return a hint such as "Did you mean optimizer.lr?" for the unknown config key `wrong`, or "".

    `keys` are the recipe's config keys and Hydra groups. `recipes_of_key` lists the bundled recipes that have
    each key.
    """
    if wrong in recipes_of_key:
        return f"Only these recipes have it: {', '.join(recipes_of_key[wrong])}."
    if wrong in ("top_k", "top_p") and f"rollout.{wrong}" in keys:  # which `ADVICE` says that training lacks
        return f"Did you mean rollout.{wrong}?"
    if hint := _translate(wrong.removeprefix(VERL_PREFIX), keys, recipes_of_key):
        return hint

    name = wrong.rpartition(".")[2]
    continued = [key for key in keys if key.startswith(f"{wrong}_")]  # model.name for model.name_or_path
    in_other_section = [key for key in keys if key.rpartition(".")[2] == name]
    misspelt = difflib.get_close_matches(wrong, keys, n=1, cutoff=0.88)
    for candidates in (continued, misspelt, in_other_section):
        if 1 <= len(candidates) <= 3:
            return f"Did you mean {' or '.join(candidates)}?"
    if hint := _translate(name, keys, recipes_of_key):  # as in train.learning_rate
        return hint

    # Last, take the closest spelling among padless's, TRL's and verl's keys together.
    hints = {foreign: _translate(foreign, keys, recipes_of_key) for foreign in _foreign_names()}
    if "." not in wrong:
        hints |= {key.rpartition(".")[2]: f"Did you mean {key}?" for key in reversed(list(keys))}
    hints |= {key: f"Did you mean {key}?" for key in keys}
    nearest = find_nearest(wrong.removeprefix(VERL_PREFIX), hints, cutoff=0.75)
    return hints[nearest] if nearest else ""


def find_nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate that is spelled most like `word`, or None if none is similar enough."""
    matches = difflib.get_close_matches(word.lower(), list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _translate(name: str, keys: Collection[str], recipes_of_key: dict[str, list[str]]) -> str:
    """Return what replaces a key of TRL's or verl's, or "" if `name` is not one."""
    for advice, names in ADVICE.items():
        if name in names.split():
            return advice
    for setting, (trl_names, verl_names) in EQUIVALENTS.items():
        if name not in (*trl_names.split(), *verl_names.split()):
            continue
        hint = f"For {'TRL' if name in trl_names.split() else 'verl'}'s {name}, use {setting}"
        key = setting.split()[-1].partition("=")[0]
        if key not in keys and key in recipes_of_key:
            hint += f", which only these recipes have: {', '.join(recipes_of_key[key])}"
        return f"{hint}."
    return ""


def _foreign_names() -> list[str]:
    return " ".join([*ADVICE.values(), *(" ".join(names) for names in EQUIVALENTS.values())]).split()
