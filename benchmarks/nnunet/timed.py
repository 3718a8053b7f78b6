"""`nnUNetv2_predict`, which also prints how long it took once it was loaded. Run as a script."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any

if __name__ == "__main__":
    from nnunetv2.inference import predict_from_raw_data as theirs

    seconds: dict[str, float] = {}

    def timed(stage: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """The method, whose time is now booked to `stage`."""

        @functools.wraps(method)  # nnU-Net reads its own signature
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **options)
            seconds[stage] = time.perf_counter() - started
            return result

        return call

    methods = {
        "warm": "predict_from_files_sequential",
        "network": "predict_logits_from_preprocessed_data",
    }
    for stage, name in methods.items():
        setattr(theirs.nnUNetPredictor, name, timed(stage, getattr(theirs.nnUNetPredictor, name)))
    theirs.predict_entry_point()
    print(json.dumps(seconds))
