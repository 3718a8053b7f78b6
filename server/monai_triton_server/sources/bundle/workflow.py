"""What a bundle's evaluator runs: which chains, inferer and networks, and with which weights."""

import re
from typing import Any

from monai.bundle import ConfigParser

from monai_triton_server.plan.stored import SpecError
from monai_triton_server.sources.bundle.config import Bundle, Config, name_of, only, step_name

EVALUATOR = "evaluator"
LOADER = "CheckpointLoader"
_EVALUATORS = ("SupervisedEvaluator", "EnsembleEvaluator")
_DATASETS = ("Dataset", "CacheDataset", "PersistentDataset", "SmartCacheDataset")
# With another value than its default, each of these changes the network's input or its result.
_LEFT_AT_DEFAULT = ("prepare_batch", "iteration_update", "mode", "decollate", "to_kwargs")
# Of MONAI's handlers, these change the result. The others load weights, log, score or save.
_ALTERING = ("PostProcessing", "DecollateBatch", "TrtHandler", "ParamSchedulerHandler")
_LOADS = re.compile(rf"load\w*\(|{LOADER}")


class Workflow:
    """The ids of the parts that a bundle's evaluator runs; without an evaluator, the usual ids."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        entries = sorted(bundle.config.items(), key=lambda entry: entry[0] != EVALUATOR)
        own = (k for k, v in entries if isinstance(v, dict) and "val_data_loader" in v)
        self.evaluator = evaluator = next(own, None)
        self.evaluator_id = evaluator or EVALUATOR  # the usual id, if one has to be added

        def part(*names: str) -> str | None:
            return bundle.find(evaluator, *names) if evaluator else None

        find = part if evaluator else bundle.find
        self.inferer, self.post = find("inferer"), find("postprocessing")
        self.handlers = bundle.components(part("val_handlers"))
        dataset = part("val_data_loader", "dataset")
        kind = bundle.raw(dataset) if isinstance(bundle.raw(dataset), dict) else {}
        self.dataset = dataset if step_name(kind.get("_target_")) in _DATASETS else None
        self.pre = (dataset and bundle.find(dataset, "transform")) or "preprocessing"
        self.is_ensemble = bool(part("networks"))  # then `network` is the id of a list
        usual = "network" if "network" in bundle.config else "network_def"
        self.network = part("networks") or part("network") or usual
        self.pred_keys = bundle.resolved(keys) if (keys := part("pred_keys")) else None
        self.may_load = bool(_LOADS.search(str(bundle.config)))  # it looks as if it loads weights
        if evaluator:
            self._check(evaluator)

    def _check(self, evaluator: str) -> None:
        bundle = self.bundle
        if (kind := step_name(bundle.config[evaluator].get("_target_"))) not in _EVALUATORS:
            raise SpecError(
                f"the evaluator {kind} cannot be served; {' and '.join(_EVALUATORS)} can"
            )
        for name in _LEFT_AT_DEFAULT:
            given = bundle.raw(bundle.find(evaluator, name))
            usual = re.search(r"PrepareBatchDefault|default_prepare_batch", str(given))
            if given not in (None, "eval", True) and not usual:
                raise SpecError(f"the evaluator's {name} cannot be served")
        for key, handler in self.handlers.items():
            name = name_of(handler)
            off = "_disabled_" in handler and bundle.resolved(f"{key}::_disabled_")
            foreign = "." in name and not name.startswith("ignite.")
            if (name in _ALTERING or foreign) and str(off).lower() != "true":
                raise SpecError(
                    f"the handler {name} cannot be served, since it may change the result. If it "
                    'does not, give it "_disabled_": true.'
                )

    def network_argument(self, name: str) -> Any:
        """Return what the configuration passes to the network's constructor under this name."""
        built = next(iter(self.bundle.components(self.network)), None)
        key = built and self.bundle.find(built, name)
        return self.bundle.resolved(key) if key else None

    def statements(self) -> tuple[list[Any], list[Any]]:
        """Return the statements up to and with the evaluator's run, and those that follow it."""
        config, start = self.bundle.config, f"@{self.evaluator_id}.run("
        runs = sorted((k for k in config if start in str(config[k])), key=lambda k: k != "run")
        listed = [config.get(key) or [] for key in ("initialize", *runs[:1], "finalize")]
        flat = [s for entry in listed for s in (entry if isinstance(entry, list) else [entry])]
        end = next((at for at, statement in enumerate(flat) if start in str(statement)), None)
        if end is None:
            return [*filter(self.concerns_network, flat), f"${start})"], []
        return flat[: end + 1], flat[end + 1 :]

    def concerns_network(self, statement: Any) -> bool:
        """Whether a statement may load weights, or change the network or the evaluator."""
        reached = self.bundle.reached(statement)
        texts = (node for node in reached.values() if isinstance(node, str))
        loads = any(map(_LOADS.search, texts))
        return loads or self.network in reached or self.evaluator in reached

    def loaders(self) -> dict[str, Config]:
        """Return, by id, each checkpoint loader in the configuration, whether or not it runs."""
        everywhere = (self.bundle.components(key, deep=True) for key in self.bundle.config)
        found = {key: node for components in everywhere for key, node in components.items()}
        return {key: node for key, node in found.items() if name_of(node) == LOADER}

    def as_written(self) -> ConfigParser:
        """Return a copy of the configuration, with an evaluator and all statements in `run`."""
        parser = self.bundle.parser()
        parser.update({"initialize": [], "run": self.statements()[0], "finalize": []})
        if not self.evaluator:
            parser[EVALUATOR] = self._plain_evaluator()
        return parser

    def _plain_evaluator(self) -> Config:
        kind, network = _EVALUATORS[self.is_ensemble], "networks" if self.is_ensemble else "network"
        parts = {"inferer": self.inferer, "postprocessing": self.post, network: self.network}
        given = {name: f"@{key}" for name, key in parts.items() if key}
        keys = {"pred_keys": self.pred_keys} if self.is_ensemble else {}
        return {"_target_": kind, "device": "@device", "val_data_loader": [], **given, **keys}

    def reduce(self, parser: ConfigParser) -> None:
        """Leave only what loads the weights and makes the result: no logging, no metrics."""
        for key, handler in self.handlers.items():
            if name_of(handler) != LOADER:
                parser[f"{key}::_disabled_"] = True
        kept = only(parser[self.evaluator_id], "network", "val_handlers", "_requires_")
        parser[self.evaluator_id] = self._plain_evaluator() | kept
        parser["run"] = [*filter(self.concerns_network, parser["run"][:-1]), parser["run"][-1]]
