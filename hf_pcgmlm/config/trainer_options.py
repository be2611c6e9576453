"""The options that go to transformers' `TrainingArguments`.

Importing that class takes seconds, so its field names are listed here. A test compares them with the real ones.
"""

from dataclasses import dataclass, fields
from importlib.metadata import version

from ..errors import UsageError
from .options import check_at_least

DEFAULT_OPTIMIZER, MUON = "adamw_torch_fused", "muon"
LISTED_VERSION = "5.27"
LIST_VALUED = ("include_for_metrics", "label_names", "debug")
_LISTED = """
output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules
gradient_accumulation_steps average_tokens_across_devices max_grad_norm label_smoothing_factor bf16 fp16 bf16_full_eval
fp16_full_eval tf32 activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
liger_kernel_config use_cache neftune_noise_alpha torch_empty_cache_steps auto_find_batch_size logging_strategy
logging_steps logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches
eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy
save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu accelerator_config
parallelism_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names
train_sampling_strategy length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed debug skip_memory_metrics do_train do_eval
do_predict resume_from_checkpoint local_rank
"""


def trainer_option_names(exact: bool = True) -> list[str]:
    """The fields of `TrainingArguments`. With `exact`, a version of transformers other than the listed one is asked."""
    if not exact or version("transformers").startswith(f"{LISTED_VERSION}."):
        return _LISTED.split()
    from transformers import TrainingArguments

    return [field.name for field in fields(TrainingArguments) if field.init]


@dataclass(frozen=True)
class TrainerOptions:
    """Those that this package reads before it builds a trainer. The defaults here are `TrainingArguments`' own."""

    output_dir: str
    learning_rate: float
    optim: str
    seed: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    per_device_eval_batch_size: int = 8
    max_steps: int = -1
    num_train_epochs: float | None = None
    bf16: bool = False
    fp16: bool = False
    do_train: bool = True  # these two are on by default for a command
    do_eval: bool = True
    do_predict: bool = False

    def __post_init__(self) -> None:
        check_at_least(self, per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=1)
        if self.do_predict:
            raise UsageError("do_predict does not apply: there is no test set to predict")
        if self.max_steps == 0 or (self.num_train_epochs is not None and self.num_train_epochs <= 0):
            raise UsageError("max_steps and num_train_epochs must be above 0; pass --do_train false to train nothing")
