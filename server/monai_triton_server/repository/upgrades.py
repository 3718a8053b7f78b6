"""All that is known of the repositories that earlier releases wrote.

Their configs have settings that do harm, and those of 0.1.0 have no model card. Format 1 of
`export.json` is not converted: it records no digest, and hashing the network now would certify
weights that someone may have replaced. Other code sees only that `network_file` is None.
"""

from pathlib import Path

from monai_triton.core.card import PARAMETER
from monai_triton_server.messages import Say
from monai_triton_server.repository import card, layout
from monai_triton_server.repository.survey import survey
from monai_triton_server.repository.transaction import Transaction, locked

_OLD_DELAY_US = 50_000  # for which a classifier waited to fill a batch


def mend(config: layout.ModelConfig) -> None:
    """Correct the harmful settings in place. `configs.py` says why each has changed."""
    for warmup in config.model_warmup:
        if warmup.name == layout.WARMUP:
            warmup.batch_size = 1
    batching = config.dynamic_batching
    if layout.is_pipeline(config) and batching.max_queue_delay_microseconds == _OLD_DELAY_US:
        batching.ClearField("max_queue_delay_microseconds")


def add_missing_cards(repository: Path, say: Say) -> None:
    """Write a card into the config of each pipeline that has none."""
    with locked(repository):
        for name, model in survey(repository).items():
            if not (model.config and model.good) or PARAMETER in model.config.parameters:
                continue
            if not layout.may_update(model.folder):
                say(f"Warning: {name} gets no model card, as its config is read-only or a link.")
                continue
            card.write_card(model.config, model.good)
            changes = Transaction(repository)
            changes.put_config(model.folder, model.config)
            changes.commit()
            say(f"Wrote the model card of {name}.")
