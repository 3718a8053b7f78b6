"""The node's threads, from its start to Ctrl-C."""

import contextlib
import importlib
import threading
from collections.abc import Callable

from pynetdicom import _config

from monai_triton.client import Client
from monai_triton.core.errors import OutputError, cause_of
from monai_triton.core.findings import REFUSED
from monai_triton.node.delivery import ResultSender
from monai_triton.node.intake import Intake
from monai_triton.node.ledger import Ledger, Log
from monai_triton.node.segmenting import SeriesSegmenter
from monai_triton.node.settings import NodeSettings
from monai_triton.node.spool import Spool

_IDLE_S, _TIDY_S, _AFTER_FAULT_S, _STOPPING_S = 0.1, 0.5, 5, 5


def serve(client: Client, settings: NodeSettings, started: Callable[[int], None], log: Log) -> None:
    """Run the node until Ctrl-C. `started` gets the port. Triton and the PACS need not be up yet."""
    _config.LOG_HANDLER_LEVEL = "none"  # its log would quote UIDs
    stop = threading.Event()

    def repeat(step: Callable[[], bool | None], idle_s: float = _IDLE_S) -> None:
        while not stop.is_set():
            try:
                if not step():
                    stop.wait(idle_s)
            except Exception as error:  # only the disk's errors are sure to quote no header
                of_disk = isinstance(error, OSError | OutputError)
                log(f"error: {cause_of(error) if of_disk else type(error).__name__}")
                stop.wait(_AFTER_FAULT_S)

    with Spool.owned(settings.spool) as spool, contextlib.suppress(KeyboardInterrupt):
        ledger = Ledger(spool, settings, log)
        intake = Intake(ledger)
        segmenter = SeriesSegmenter(client, ledger, stop)
        sender = ResultSender(ledger, settings)

        def tidy() -> None:
            intake.tidy()
            ledger.tidy()

        steps = [sender.step, *[segmenter.step] * settings.workers]
        threads = [threading.Thread(target=repeat, args=[step], daemon=True) for step in steps]
        # A mistyped --model shows at once.
        # Not in this thread, where a SIGTERM that comes during gRPC's imports can get lost.
        threads.append(threading.Thread(target=segmenter.cards, daemon=True))
        with intake.listening() as port:
            ledger.resume()
            started(port)
            _upgrade_format_1(ledger)
            # Now, so that the first series does not wait for it.
            importlib.import_module("monai_triton.formats.dicom.writing.seg")
            for thread in threads:
                thread.start()
            try:
                repeat(tidy, _TIDY_S)
            finally:
                stop.set()
                sender.close()
                for thread in threads:
                    thread.join(_STOPPING_S)


def _upgrade_format_1(ledger: Ledger) -> None:
    """Redo the unsent results that may be wrong, which a spool of format 1 did not keep back."""
    for id, name in ledger.unsent():
        entry = ledger.entry(id)
        if "format_version" in entry.model_fields_set:  # the states of format 1 have no number
            continue
        warnings = entry.results[name].warnings
        if {*REFUSED, "empty_mask"}.intersection(warnings) or ledger.shortfall(id):
            ledger.redo(id)
