"""A client with a server of its own, which starts only when a call needs it."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from google.protobuf.json_format import MessageToDict
from typing_extensions import override

from monai_triton.client import Client
from monai_triton.core.card import VersionCard
from monai_triton.core.errors import MonaiTritonError, UnknownModelError, UnreachableError
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import Method, ProbeReport
from monai_triton.remote import RemoteModel
from monai_triton.rpc.monitor import OnProgress
from monai_triton.rpc.replicas import Replicas
from monai_triton_server.embedded import shadow
from monai_triton_server.embedded.server import EmbeddedServer
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import About
from monai_triton_server.repository.integrity import PipelineVersion
from monai_triton_server.repository.survey import Survey, survey


class OwnClient(Client):
    """Calls `models` on an embedded server, and until that runs, answers from their files if it can.

    Attributes:
        read_ahead: Called while the server loads, if it starts before the first scan is read.
    """

    def __init__(
        self,
        repository: Callable[[], Path],
        models: Sequence[str],
        known: Mapping[tuple[str, int], Method],
        device: str,
        say: Say,
        **options: Any,
    ) -> None:
        """`known` has what a results folder recorded of the versions that it must stay on."""
        super().__init__(model=models[0], **options)
        self._repository, self._models, self._known = repository, models, known
        self._device, self._say, self._options = device, say, options
        self._server: EmbeddedServer | None = None
        self._failure: str | None = None
        self._starting, self._running = threading.Lock(), contextlib.ExitStack()
        self.read_ahead: Callable[[], None] = lambda: None

    def start(self, while_loading: Callable[[], None] = lambda: None) -> None:
        """Start the server unless it runs. A start that has failed is not tried again."""
        with self._starting:
            if not (self._server or self._failure):
                folder = self._folder
                self._say("Starting Triton...")
                self._server = EmbeddedServer(
                    folder,
                    say=self._say,
                    device=self._device,
                    only=self._models,
                    while_loading=while_loading,
                )
                try:
                    self._running.enter_context(self._server)
                except (MonaiTritonError, OSError) as error:
                    self._failure = str(error)
                else:
                    super().__init__(self._server.grpc_url, model=self._model, **self._options)
            if self._failure:
                raise UnreachableError(self._failure)  # which ends a run, and blames no scan

    @override
    def close(self) -> None:
        self._failure = "the run has ended"
        if self._server:
            self._server.give_up()  # another thread may be waiting for its start
        with self._starting, self._running:
            super().close()

    @cached_property
    def _folder(self) -> Path:
        return self._repository()

    @cached_property
    def _entries(self) -> Survey:
        return survey(self._folder, only=self._models)

    def _stored(self, model: str | None, version: int | None) -> PipelineVersion | None:
        """Return the version that would answer, or None if the server runs or must explain a fault."""
        name = model or self._model
        if self._server or (entry := self._entries[name]).complaints or not entry.good:
            return None
        if version and version not in entry.good:
            has = ", ".join(f"v{number}" for number in entry.good)
            raise UnknownModelError(f"{self._folder} does not hold {name} v{version}; it has {has}")
        return entry.good[version or max(entry.good)]

    @property
    @override
    def _replicas(self) -> Replicas:
        self.start()
        return super()._replicas

    @override
    def _remote(
        self, model: str | None, version: int | None, progress: OnProgress | None = None
    ) -> RemoteModel:
        self.start()  # before the call's deadline begins
        return super()._remote(model, version, progress)

    @override
    def _describe(self, model: str | None = None, version: int | None = None) -> ModelInfo:
        if self._stored(model, version):
            config = shadow.config_of(self._entries[model or self._model], None)
            info = ModelInfo.from_config(MessageToDict(config, preserving_proto_field_name=True))
            with contextlib.suppress(ValueError):  # a mistyped limit, which the load will name
                if info.card:
                    return info
        return super()._describe(model, version)

    @override
    def _version_card(self, model: str | None, version: int | None) -> VersionCard | None:
        if stored := self._stored(model, version):
            return self._describe(model, version).card.versions.get(stored.folder.name)
        return super()._version_card(model, version)

    @override
    def _identify(
        self,
        model: str | None = None,
        version: int | None = None,
        progress: OnProgress | None = None,
        host: str | None = None,
    ) -> ProbeReport:
        method = self._known.get((model or self._model, version or 0))
        if not (method and (stored := self._stored(model, version))):
            self.start(self.read_ahead)
            return super()._identify(model, version, progress, host)
        # Only the running model knows its method, but nothing of that changes except the makers' words.
        made = {key: value for key, value in method.items() if key not in About.model_fields}
        report = {
            "model": model or self._model,
            "model_version": version,
            "weights": stored.export.weights.published(),
            "keep_largest": None,  # the folder has its own setting
            "method": made | stored.about.published(),
        }
        return cast(ProbeReport, report)
