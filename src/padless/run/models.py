"""Loads a run's models: the policy, and the reference, teachers and critics that its recipe asks for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from padless.checkpoints.load import read_optimizer_records
from padless.checkpoints.save import checkpoint_tensors
from padless.config import ModelConfig, OptimizerConfig, TeacherConfig
from padless.engines.local.engine import LocalEngine
from padless.engines.local.images import PromptImages
from padless.engines.local.select_decoder import DecoderChoice, accelerate_decoder, select_decoder
from padless.errors import UserError
from padless.kernels.attention import set_attn_implementation
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.blocks import run_in_fp32
from padless.model.classifier import build_classifier, init_score_weight, is_classifier, load_score_weight
from padless.model.compile import Compiler, check_compiled
from padless.model.fsdp import ParallelModel, ReplicatedModel, S, ShardedModel, local_shard
from padless.model.heads import Critic, Policy, RewardModel
from padless.model.identity import describe_difference, identify_model
from padless.model.limits import bidirectional_layers, why_not_in_bf16
from padless.model.loading import is_quantized, load_model
from padless.model.lora.apply import add_lora, disable_adapters
from padless.model.lora.nf4 import describe_quantization, nf4_layers
from padless.model.lora.token_rows import add_token_rows, tokens_to_train
from padless.model.multimodal import drop_kept_towers, has_towers, is_in_tower
from padless.model.parameters import freeze, freeze_and_check, require_matches
from padless.model.routers import RouterLoss
from padless.model.select_kernels import CHUNKED_HEAD, SEQUENCE_SPLITTING, FastPathChecks, select_nf4_kernel
from padless.model.self_check import Probe
from padless.model.vision.features import ImageFeatures
from padless.model.vision.tower import VisionTower
from padless.model.vision.training import require_input_gradients
from padless.model.vocabulary import resize_vocabulary
from padless.optim import Optimizer, optimizer_class
from padless.parallel.ranks import Ranks
from padless.run.autotune import autotune_microbatches
from padless.run.job import Job
from padless.run.memory import GpuMemory, RecipeModels
from padless.run.moving_reference import MovingReference
from padless.run.startup_checks import FastPaths, find_image_run, select_fast_paths
from padless.run.vision import Towers
from padless.terminal import show_progress

if TYPE_CHECKING:
    from padless.engines.vllm.engine import VllmEngine
    from padless.model.vision.self_check import ImageRun

COMPILED = "compiled blocks"


class Models:
    """A run's models, each in a `Learner` (model wrapper). The policy loads at once, the others on demand.

    With `generates`, padless's fast decoder is compared with transformers' own code while the policy loads,
    because doing so later means loading the model again.
    """

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        dtype: torch.dtype,
        gpu: GpuMemory | None,
        generates: bool,
        say: Callable[[str], None],
    ) -> None:
        self.job, self.cfg, self.ranks, self.dtype, self.gpu, self._say = job, job.cfg, ranks, dtype, gpu, say
        self.checks = FastPathChecks(ranks)
        self.compiles = job.should_compile(bool(gpu), ranks.size)
        self.vllm: VllmEngine | None = None  # under engine=vllm, once `connect_to_vllm` has run
        self.teachers: list[tuple[str, Learner]] = []
        self.moving: dict[str, MovingReference] = {}  # by the name that checkpoints store each under
        self.has_reference = self.training_has_begun = False
        self._trains = not self.cfg.eval_only
        self._learners: list[Learner] = []  # all that share the policy's planner
        self._asked_for = RecipeModels(job)
        self.towers = Towers(job, ranks, dtype, self._explain_out_of_memory, say)

        # Load the policy, and check the fast kernels on it before LoRA, casting and sharding change it.
        policy = Policy(self._load(self.cfg.model), None, job.temperature)
        _require_embedding_rows(job, len(policy.model.get_input_embeddings().weight))
        self.quantization = describe_quantization(policy.model)
        self._trained_token_ids = self._find_trained_token_ids(policy)
        self.fast_paths = self._select_fast_paths(
            policy,
            find_image_run(job, self.cfg.model, job.chat),
            self.checks,
            decodes=generates and not self.cfg.engine.is_remote,
            keep_logits=not self.cfg.train.gradient_checkpointing,
        )
        self.layout = self.fast_paths.layout

        token_ids = self._add_lora(policy.model, self._trained_token_ids)
        self.trained_tokens: list[str] = job.chat.tokenizer.convert_ids_to_tokens(token_ids)
        if policy.head and type(policy.model.get_output_embeddings()) is not nn.Linear:
            policy.head = None
            self.checks.refused[CHUNKED_HEAD] = "LoRA wraps the head"
        if self.gpu and not policy.head:
            self.gpu = self.gpu.assuming(chunked_head=False)

        self.planner = self._build_planner()
        module = policy if job.spec.can_generate else self._build_reward_model(policy)
        tower = self.towers.load_trainable() if job.trains_vision else None
        if self._trains:
            freeze_and_check([module, tower] if tower else module, self.cfg)
        self.policy = self._build_trained(module, self.cfg.optimizer, tower)
        self.image_features = self.policy.weights.tower or self.towers.starting  # the policy's
        self.trained = {"policy": self.policy}  # checkpoints and exports hold all of these
        if job.routers and self._trains:
            self.policy.router_loss = RouterLoss(job.routers, self.policy.weights)

        self._compile(self.policy, "policy")
        self.compiles = module.is_compiled  # if the policy fails the check, the other models do not try
        if self.gpu and not self.compiles:  # eager blocks need more memory, so the token budget falls
            self.gpu = self.gpu.assuming(compiled=False)
            self.policy.planner = self.planner = self._build_planner()

        self.decoder = self.fast_paths.decoder
        if self.decoder:
            self.decoder = self._accelerate_decoder(self.decoder, self.fast_paths.probe)

    def reference(self) -> Learner:
        """Return the starting model, frozen. Under LoRA it is the policy with its adapters off."""
        if not self.job.spec.can_generate:
            raise UserError("A recipe that trains a reward model has no reference model.")
        self.has_reference = True
        if name := self.cfg.eval.reference:
            source = replace(self.cfg.model, name_or_path=name, revision=None, base=None, base_revision=None)
            weights = self._parallelize(self._load_frozen_policy(source))
            reference = self._add_learner(weights, self.towers.frozen(source))
        elif not self._trains:
            return self.policy
        elif self.cfg.lora.rank:
            scoring = partial(disable_adapters, self.policy.weights.module)
            reference = self._add_learner(self.policy.weights, scoring=scoring)
        else:
            self._asked_for.references += 1
            self._update_memory_estimate()
            reference = self._add_learner(self._parallelize(self._load_frozen_policy(self.cfg.model)))
        return self._compile(reference, "reference")

    def moving_reference(self) -> MovingReference:
        """Return the starting model as a reference that its `follow` method moves towards the policy."""
        if self.training_has_begun:
            raise UserError(
                "Build the moving reference before the loop over run.steps(), so that checkpoints include it."
            )
        if not self._trains:  # no step is made, so it never moves
            return cast(MovingReference, self.reference())
        # Under LoRA it runs the policy's own compiled blocks, so none are compiled without adapters.
        frozen = self.policy if self.cfg.lora.rank and self.job.spec.can_generate else self.reference()
        self._asked_for.moving_references += 1
        self._update_memory_estimate()
        with self._explain_out_of_memory():
            tower = self.towers.trained(self.policy.weights) if self.job.trains_vision else None
            reference = MovingReference(frozen, self.policy.weights, tower)
        self._learners.append(reference)
        self.moving[f"reference_{len(self.moving) + 1}"] = reference
        return reference

    def teacher(self, cfg: TeacherConfig) -> Learner:
        """Load a frozen teacher for distillation, which computes log-probs at the policy's temperature."""
        source = cfg.source
        if source not in self.cfg.teachers.values():  # `prepare_job` has validated those
            self.job.validate_teacher(source)
            self._asked_for.teachers.append(source)
            self._update_memory_estimate()
        if self._trains:
            _require_different_weights(self.job, source)

        checks = FastPathChecks(self.ranks)  # a teacher may be of another family, with its own limits
        model = self._load(source, checks)
        # Both tokenizers have the same tokens, so resizing only adds or removes unused rows.
        resize_vocabulary(model, len(self.policy.weights.module.model.get_input_embeddings().weight))
        module = Policy(model, None, self.job.temperature).requires_grad_(False)
        chat = self.job.teacher_chat(source)
        try:
            paths = self._select_fast_paths(
                module, find_image_run(self.job, source, chat), checks, is_teacher=True
            )
        except UserError as error:
            raise UserError(f"The teacher {source.name_or_path}: {error}") from error
        self.checks.refused |= {f"{path} in the teacher": reason for path, reason in checks.refused.items()}

        planner = replace(
            self.planner,
            layout=paths.layout.name,
            across_passes=paths.splits_sequences,
            whole_images=bool(bidirectional_layers(model.config)),
        )
        weights = self._parallelize(module, is_teacher=True)
        features = self.towers.frozen(source, chat.images)
        teacher = Learner(weights, planner, paths.layout, image_features=features)
        self.teachers.append((source.name_or_path, teacher))
        return self._compile(teacher, "teacher")

    def critic(self, lr: float) -> Learner:
        """Return a copy of the starting model with a value head and an optimizer of its own."""
        if not self._trains:
            return cast(Learner, _LazyLearner(partial(self._build_critic, self.cfg.optimizer)))
        if self.training_has_begun:
            raise UserError(
                "Build the critic before the loop over run.steps(), so that checkpoints include it."
            )
        name = self._asked_for.add_critic(lr)
        self._update_memory_estimate()
        self.trained[name] = self._build_critic(self._asked_for.optimizers[name])
        return self.trained[name]

    def set_optimizer(self, learner: Learner, optimizer: Any, **settings: Any) -> None:
        """Give the policy or a critic another optimizer: a name such as "muon", or a torch optimizer's class.

        `settings` are keys of the config's `optimizer` section, or the class's keyword arguments. `lr`,
        `weight_decay` and `lr_scales` stay as they were, unless they are among them.
        """
        if not self._trains:
            return
        name = next((name for name, trained in self.trained.items() if trained is learner), None)
        if self.training_has_begun or not name:
            raise UserError("set_optimizer takes the policy or a critic, before the loop over run.steps().")
        require_matches(learner.weights.modules, "lr_scales", settings.get("lr_scales", ()))
        cfg = self._asked_for.set_optimizer(name, optimizer, **settings)
        self._update_memory_estimate()
        learner.optimizer = self._build_optimizer(learner.weights, cfg)

    @cached_property
    def engine(self) -> "LocalEngine | VllmEngine":
        """The engine that generates from the policy."""
        if self.vllm:
            return self.vllm
        self.decoder = self.decoder or self._select_decoder_late()
        return self.local_engine(self.decoder)

    def local_engine(self, decoder: DecoderChoice) -> LocalEngine:
        """Return a new engine that generates from the policy in this process."""
        decoder = decoder.with_images(PromptImages(self.image_features, self.layout))
        return LocalEngine(self.policy.weights, decoder, self.job.chat, self.cfg.rollout)

    def tensors(self) -> dict[str, Tensor]:
        """Return the live weights and optimizer state that a checkpoint saves."""
        return checkpoint_tensors(self.trained) | self.moving_tensors()

    def moving_tensors(self) -> dict[str, Tensor]:
        """Return the live weights of the moving references, by their names in a checkpoint."""
        return {
            f"{name}/weight/{key}": master.detach()
            for name, reference in self.moving.items()
            for key, master in reference.masters.items()
        }

    def optional_tensors(self) -> list[str]:
        """Return the names of the tensors that keep their starting values if a checkpoint lacks them.

        Its recipe may have had no moving reference, and Gemma's towers are among the weights only on text.
        """
        towers = filter(is_in_tower, self.tensors()) if has_towers(self.policy.weights.module) else ()
        return [*self.moving_tensors(), *towers]

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: learner.optimizer for name, learner in self.trained.items() if learner.optimizer}

    def restore(self, checkpoint: Path) -> dict[str, Tensor]:
        """Give the optimizers their records in a checkpoint, and return the tensors to load the rest into."""
        records = read_optimizer_records(checkpoint)
        for name, optimizer in self.optimizers.items():
            if name not in records:
                raise UserError(f"The recipe trains a {name}, which the checkpoint does not have.")
            if not optimizer.can_continue(records[name]):
                self._say(f"The {name}'s optimizer is not the checkpoint's, so its state starts afresh.")
        return checkpoint_tensors(self.trained, records) | self.moving_tensors()

    def autotune_token_budget(self, gpu: GpuMemory) -> None:
        """Lower the token budget until microbatches fit on the GPU. Call it once all models are built."""
        with self._explain_out_of_memory():
            # The trial must leave room for the optimizers' state. A torch optimizer of the user's creates it
            # only in its first step, so a tensor of that size stands in.
            state_bytes = 0
            for optimizer, per_weight in zip(self.optimizers.values(), gpu.estimate.optimizer_bytes):
                optimizer.allocate()
                if optimizer.cfg._target_ and not self.cfg.distributed.cpu_offload:
                    masters = optimizer.weights.masters.values()
                    state_bytes += int(per_weight * sum(local_shard(master).numel() for master in masters))
            _stand_in = torch.empty(state_bytes, dtype=torch.uint8, device=self.ranks.device)
        trained = list(self.trained.values())
        try:
            planner = autotune_microbatches(self.job, trained, gpu)
        except UserError:
            if not self._trade_speed_for_memory(gpu):
                raise
            planner = autotune_microbatches(self.job, trained, self.gpu or gpu)

        if planner.across_passes != self.planner.across_passes:
            reason = "the keys and values that it keeps do not fit in the GPU's memory"
            self.checks.refused[SEQUENCE_SPLITTING] = reason
        self._use_planner(planner)

    def _update_memory_estimate(self) -> None:
        """Count a model that the recipe has asked for. Raise if it cannot fit, or else make room for it."""
        if not self.gpu or self.training_has_begun:
            return
        if (estimate := self._asked_for.count_in(self.gpu.estimate)) != self.gpu.estimate:
            self.gpu = self.gpu.fit(estimate)
            self._use_planner(self._build_planner())
            self._keep_gathered(self.gpu.estimate.stays_gathered)

    def _keep_gathered(self, stays_gathered: bool) -> None:
        for learner in self._learners:
            if isinstance(learner.weights, ShardedModel):
                learner.weights.keep_gathered(stays_gathered)

    def _use_planner(self, planner: Planner) -> None:
        self.planner = planner
        for learner in self._learners:
            learner.planner = planner
        for _, teacher in self.teachers:
            teacher.planner = replace(teacher.planner, max_tokens=planner.max_tokens)

    def _trade_speed_for_memory(self, gpu: GpuMemory) -> bool:
        """Turn off the two speed-ups that cost memory, and return whether either was on.

        One keeps the LM head's logits for the backward pass, and the other keeps FSDP's weights unsharded
        between microbatches.
        """
        policy = self.policy.weights.module
        keeps_logits = isinstance(policy, Policy) and policy.head and policy.head.keeps_all_chunks
        if keeps_logits:
            policy.head = replace(policy.head, keeps_all_chunks=False)
        self._keep_gathered(False)
        self.gpu = gpu.assuming(stays_gathered=False)
        return bool(keeps_logits or gpu.estimate.stays_gathered)

    def _load(self, source: ModelConfig, checks: FastPathChecks | None = None) -> Any:
        with show_progress(f"Loading {source.name_or_path}"):
            model = load_model(source)
        if self.job.loads_tower:
            drop_kept_towers(model)
        with self._explain_out_of_memory():
            select_nf4_kernel(model, checks or self.checks, self.dtype)
        return model

    def _load_frozen_policy(self, source: ModelConfig) -> Policy:
        """Load a frozen model of the policy's architecture, and give it the same kernels as the policy."""
        policy, model = self.policy.weights.module, self._load(source)
        if source != self.cfg.model and _architecture(model) != _architecture(policy.model):
            raise UserError(
                "eval.reference must be the model that the evaluated one was trained from, but "
                f"{source.name_or_path} has a different architecture or size."
            )
        frozen = Policy(model, policy.head, policy.temperature).requires_grad_(False)
        frozen.copy_kernels_from(policy)
        return frozen

    def _build_critic(self, optimizer: OptimizerConfig) -> Learner:
        model = self._load(self.cfg.model)
        critic = Critic(model, self.cfg.seed)
        critic.copy_kernels_from(self.policy.weights.module)
        self._add_lora(model, self._trained_token_ids if self.cfg.model.add_tokens else [])
        freeze(critic, self.cfg.model.freeze)
        return self._compile(self._build_trained(critic, optimizer), "critic")

    def _build_reward_model(self, policy: Policy) -> RewardModel:
        """Build a reward model by putting a score head on the already checked backbone of `policy`."""
        source, model = self.cfg.model, policy.model
        if self.cfg.lora.tokens not in ("auto", []):
            raise UserError(
                "lora.tokens cannot be used when training a reward model. Use "
                "lora.modules_to_save=[embed_tokens]."
            )
        if is_classifier(self.job.model_config):
            score_weight = load_score_weight(source)
        elif self._trains:
            score_weight = init_score_weight(model, self.cfg.seed)
        else:
            raise UserError(f"{source.name_or_path} is not a reward model, so it has no scores to evaluate.")
        set_attn_implementation(model, policy.default_attention)
        classifier = build_classifier(model, score_weight, self.job.chat.pad_id, source.trust_remote_code)
        reward_model = RewardModel(classifier)
        reward_model.copy_kernels_from(policy)
        return reward_model

    def _find_trained_token_ids(self, policy: Policy) -> list[int]:
        """Return the tokens whose embedding rows are trained beside LoRA, such as newly added ones."""
        if not self.cfg.lora.rank:
            return []
        ids = set(self.job.chat.tokenizer.convert_tokens_to_ids(self.cfg.model.add_tokens))
        if self.job.spec.can_generate:
            ids |= set(tokens_to_train(self.cfg.lora, policy.model, self.job.chat))
        return sorted(ids)

    def _add_lora(self, model: Any, token_ids: list[int]) -> list[int]:
        """Add the run's LoRA adapters, if any. Return the `token_ids` whose embeddings it made trainable."""
        if self.cfg.lora.rank:
            add_lora(model, self.cfg.lora, self.cfg.seed)
        return token_ids if add_token_rows(model, token_ids) else []

    def _build_trained(
        self, module: S, optimizer: OptimizerConfig, tower: VisionTower | None = None
    ) -> Learner:
        """Wrap a module and a new optimizer in a `Learner`, which trains it, and any vision tower with it.

        Under `eval_only`, freeze the module.
        """
        if not self._trains:
            return self._add_learner(self._parallelize(module.requires_grad_(False)))
        if self.cfg.train.gradient_checkpointing:
            # Do this before sharding, which copies the module for measuring peak memory.
            apply_activation_checkpointing(module)
        if tower:
            require_input_gradients(module.model)
        weights = self._parallelize(module)
        if tower:
            weights.add_tower(self.towers.trained(weights, tower))
        return self._add_learner(weights, weights.tower, optimizer=self._build_optimizer(weights, optimizer))

    def _build_optimizer(self, weights: ParallelModel[Any], cfg: OptimizerConfig) -> Optimizer:
        return optimizer_class(cfg)(weights, cfg, self.cfg.train.max_grad_norm)

    def _add_learner(
        self, weights: ParallelModel[Any], features: ImageFeatures | None = None, **options: Any
    ) -> Learner:
        """Wrap a model of the policy's architecture. By default it sees through the starting vision tower."""
        features = features or self.towers.starting
        self._learners.append(Learner(weights, self.planner, self.layout, image_features=features, **options))
        return self._learners[-1]

    def _parallelize(self, module: S, is_teacher: bool = False) -> ParallelModel[S]:
        """Move a module to the device in the run's precision, replicated or sharded by FSDP."""
        distributed, config = self.cfg.distributed, module.model.config
        if self.dtype != torch.float32 and (reason := why_not_in_bf16(config)):
            raise UserError(
                f"This {config.model_type} model cannot run in bf16: {reason}. Pass train.precision=fp32."
            )
        # Do this before sharding, which copies the module for measuring peak memory. The copy must compile
        # too.
        module.compiler = Compiler(module) if self.compiles else None
        with self._explain_out_of_memory():
            if not distributed.shards(self.ranks.size):
                return ReplicatedModel(module, self.ranks, self.dtype)
            if not torch.distributed.is_initialized():
                raise UserError(
                    "distributed.cpu_offload needs a launcher, even for one process. Start the run with "
                    "./launch.sh."
                )
            weights = ShardedModel(
                module, self.ranks, self.dtype, distributed.cpu_offload, distributed.shard_size
            )
        # The memory estimate allows for one unsharded model of the policy's size. A teacher may be larger, so
        # its weights are resharded after every forward pass.
        weights.keep_gathered(bool(self.gpu and self.gpu.estimate.stays_gathered) and not is_teacher)
        return weights

    def _compile(self, learner: Learner, role: str) -> Learner:
        """Compile a model, unless that changes its results. Call it after adding all adapters and hooks."""
        module, path = learner.weights.module, COMPILED if role == "policy" else f"{COMPILED} in the {role}"
        if module.is_compiled:
            self._say(f"Compiling the {role}. The first time can take a minute; later runs use the cache.")
            arguments = learner.weights, learner.layout, learner.planner.max_tokens, self.job.max_length
            with self._explain_out_of_memory(), learner.scoring():
                module.compiler.enabled = self.checks.passes(path, check_compiled, *arguments)
        return learner

    def _build_planner(self) -> Planner:
        gpu_budget = self.gpu.token_budget if self.gpu else None
        planner = self.job.build_planner(self.layout.name, self.ranks.size, gpu_budget)
        return replace(planner, across_passes=self.fast_paths.splits_sequences)

    def _select_fast_paths(
        self, policy: Policy, images: "ImageRun | None", checks: FastPathChecks, **options: bool
    ) -> FastPaths:
        padding, pad_id = self.cfg.padding.name, self.job.chat.pad_id
        with self._explain_out_of_memory(), show_progress("Checking the fast kernels against transformers"):
            return select_fast_paths(
                policy,
                checks,
                self.dtype,
                self.job.max_length,
                padding=padding,
                pad_id=pad_id,
                images=images,
                **options,
            )

    def _select_decoder_late(self) -> DecoderChoice:
        """Choose the decoding implementation when a non-RL recipe, such as SFT, first generates.

        The fast decoder is used only if it reproduces transformers' results. That test needs an unsharded
        fp32 model, so the model is loaded again: the policy has been cast and perhaps sharded by now.
        """
        policy, first_probe = self._load_frozen_policy(self.cfg.model), self.fast_paths.probe
        with self._explain_out_of_memory(), run_in_fp32(policy, self.ranks.device):
            probe = Probe(policy, self.ranks.device, self.job.max_length)
            probe.layers, probe.recurrent_layers = first_probe.layers, first_probe.recurrent_layers
            probe.images = first_probe.images
            decoder = select_decoder(probe, self.checks, self.layout, self.dtype)
        return self._accelerate_decoder(decoder, probe)

    def _accelerate_decoder(self, decoder: DecoderChoice, probe: Probe) -> DecoderChoice:
        if not self.gpu:  # on a CPU, entering each compiled block costs a decode step more than it saves
            return decoder
        with self._explain_out_of_memory():
            return accelerate_decoder(decoder, probe, self.checks, self.policy.weights)

    def _explain_out_of_memory(self) -> AbstractContextManager[None]:
        return self.gpu.explain_out_of_memory_while_loading() if self.gpu else nullcontext()


class _LazyLearner:
    """Stands in for a critic under `eval_only`, and loads it only if the recipe uses it."""

    def __init__(self, build: Callable[[], Learner]) -> None:
        self._learner = cache(build)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner(), name)


def _architecture(model: Any) -> tuple[str, dict[str, tuple[int, ...]]]:
    """Return a model's type and the shape of each weight, to compare it with another model."""
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    for name, layer in nf4_layers(model).items():
        shapes[f"{name}.weight"] = layer.nf4.shape[::-1] if layer.was_conv1d else layer.nf4.shape
    return model.config.model_type, shapes


def _require_different_weights(job: Job, teacher: ModelConfig) -> None:
    """Raise if the teacher is the student itself. A quantized copy of it counts as different."""
    if is_quantized(job.cfg.model) != is_quantized(teacher):
        return
    assert job.model_identity
    if not describe_difference(job.model_identity, identify_model(teacher)):
        raise UserError(
            f"The teacher {teacher.name_or_path} has the student's own weights, so there is nothing to learn."
        )


def _require_embedding_rows(job: Job, num_rows: int) -> None:
    """Raise if the run uses a token id beyond the model's embedding matrix.

    A tokenizer may have such tokens as long as they are unused, as Gemma 3's does.
    """
    chat = job.chat
    largest_id = max(chat.stop_ids | {chat.pad_id})
    if len(chat.tokenizer) > num_rows:
        for example in chain(job.data.train, job.data.eval or ()):
            largest_id = max(largest_id, *(int(sequence.tokens.max()) for sequence in example.sequences))
    if largest_id >= num_rows:
        raise UserError(
            f"The token {chat.tokenizer.convert_ids_to_tokens(largest_id)!r} (id {largest_id}) lies outside "
            f"the model's vocabulary of {num_rows}. Use the model's own tokenizer, or save the model again "
            "after `resize_token_embeddings(len(tokenizer))`."
        )
