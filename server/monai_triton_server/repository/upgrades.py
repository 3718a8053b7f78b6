"""Settings that 0.1.0 and 0.2.0 wrote, and that do harm. `add` and the embedded server mend them."""

from monai_triton_server.repository import layout

WARMUP = "zeros"  # the name of the one that `add` writes
_OLD_FILE_BATCHING_US = 50_000


def mend(config: layout.ModelConfig) -> None:
    """In place. `configs.py` says why each is now otherwise."""
    for warmup in config.model_warmup:
        if warmup.name == WARMUP:
            warmup.batch_size = 1
    batching = config.dynamic_batching
    if (
        layout.is_pipeline(config)
        and batching.max_queue_delay_microseconds == _OLD_FILE_BATCHING_US
    ):
        batching.ClearField("max_queue_delay_microseconds")
