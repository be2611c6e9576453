"""The optimizers of the commands."""

DEFAULT_OPTIMIZER = "adamw_torch_fused"
