"""A model's YAML file as a `Source`: the bundle that it stands for."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from typing_extensions import override

from monai_triton.core.contract import format_shape
from monai_triton.core.summary import some
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.messages import Say
from monai_triton_server.plan import compiler
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.runtimes import probes
from monai_triton_server.sources import base
from monai_triton_server.sources.base import composed, image_step, pred_step
from monai_triton_server.sources.bundle.config import Bundle, Config
from monai_triton_server.sources.bundle.source import BundleSource
from monai_triton_server.sources.bundle.weights import ANY_KEY
from monai_triton_server.sources.bundle.workflow import LOADER
from monai_triton_server.sources.checkpoints import is_torchscript
from monai_triton_server.sources.one_file import components, crop, label_names
from monai_triton_server.sources.one_file.lines import YamlValue
from monai_triton_server.sources.outputs import OutputPath, tensors_in

FORMAT_VERSION = 1
_KEYS = (
    *("format_version", "network", "weights", "weights_key", "modality", "channels", "transforms"),
    *("window", "postprocessing", "labels", "ensemble", "flips", "output", "crop"),
)
_MODALITIES = ("CT", "MR", "MRI", "PT", "US", "CR", "DX", "MG", "NM", "XA", "OT")
_JOINS = {"mean": "MeanEnsembled", "vote": "VoteEnsembled"}
_SCRIPTED = (".ts", ".pt", ".pth", ".jit", ".torchscript")


class OneFileSource(BundleSource):
    """A model in a YAML file. The file's paths count from its own folder."""

    is_bundle = False

    def __init__(self, file: Path, scratch: Path, trust: bool) -> None:
        self._folder, self._given = file.resolve().parent, _settings(YamlValue.read(file))
        if trust:
            sys.path.insert(0, str(self._folder))
        self._stages = [crop.stage_of(self._given["crop"])] if self._given["crop"] else []
        inferer = components.inferer(self._given["window"])
        self._notes: list[str] = []
        networks, first = self._networks(trust)
        shape, classes, output = self._signature(networks, first, inferer)
        self._pre = components.chain(self._given["transforms"], IMAGE_KEY, shape[0], self._notes)
        chains = self._chains(classes, len(networks["folds"]))
        argmax = any(step.get("argmax") for step in chains["postprocessing"]["transforms"])
        self._names = label_names.by_number(self._given["labels"], classes, argmax)
        image = {"num_channels": shape[0], "spatial_shape": shape[1:], **self._image()}
        pred = {"format": "segmentation", "num_channels": classes, "channel_def": self._names}
        metadata = {
            "network_data_format": {"inputs": {IMAGE_KEY: image}, "outputs": {PRED_KEY: pred}},
            "monai_triton": {
                "flips": self._flips(3 if "spatial_dim" in inferer else len(shape) - 1),
                "output": output,
            },
        }
        config = {"inferer": inferer, **networks, **chains}
        super().__init__(Bundle(file.stem, self._folder, config, metadata, trust), scratch)
        self.bundle.notes += self._notes

    @override
    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> base.Description:
        try:
            spec, shape = super().describe(network_name, keep_largest, axis_order, say)
            small = [len(spec.input.channels), *[12, 14, 16][: spec.input.spatial_dims]]
            components.try_in_turn(self._given["transforms"], self._pre, small)
            rehearse(compiler.compile_plan(spec), torch.device("cpu"))
        except SpecError as error:
            if not self._given["postprocessing"] or "--axis-order" in str(error):
                raise
            raise self._given["postprocessing"].mistake(str(error)) from error
        if self._names:
            label_names.check(self._given["labels"], self._names, spec)
        if len(self._given["channels"].items()) not in (0, count := len(spec.input.channels)):
            raise self._given["channels"].mistake(f"the model takes {count} channel(s)")
        return spec, shape

    @override
    def stages(self) -> list[base.StageSource]:
        return self._stages

    @override
    def load(self, given: Path | None = None, key: str | None = None) -> base.TrainedModel:
        if given:
            return super().load(given, key)
        own_key = self._given["weights_key"].text() if self._given["weights_key"] else None
        for value in self._weights:
            self._path(value)
        with self._weights[0].blamed("the weights cannot be loaded"):
            return super().load(None, key or own_key)

    def _path(self, value: YamlValue, *, needed: bool = True) -> Path:
        file = self._folder / Path(value.text().replace("\\", "/")).expanduser()
        if needed and not file.is_file():
            beside = [f.name for f in file.parent.glob("*") if f.suffix in (*_SCRIPTED, ".ckpt")]
            if beside:
                raise value.unknown(file.name, f"a file in {file.parent}", beside)
            raise value.mistake(f"{file}: no such file")
        return file

    def _networks(self, trust: bool) -> tuple[Config, torch.nn.Module]:
        """Return the configuration that builds and loads the folds, and one, perhaps untrained."""
        network, weights = self._given["network"], self._given["weights"]
        scripted = all(v.is_text and v.text().lower().endswith(_SCRIPTED) for v in network.items())
        if scripted and network and weights:
            raise weights.mistake("a TorchScript network has its own weights; remove this line")
        self._weights = (network if scripted and network else weights).items()
        if not self._weights:
            raise network.mistake("the file must name a network and its weights, or TorchScript")
        paths = [self._path(value, needed=scripted) for value in self._weights]
        folds: list[Any] = [f"$torch.jit.load(@files::{fold})" for fold in range(len(paths))]
        loaders = [
            {"_target_": LOADER, "load_path": str(path), "load_dict": {ANY_KEY: f"@folds::{fold}"}}
            for fold, path in enumerate(paths)
        ]
        if scripted:
            for value, path in zip(self._weights, paths, strict=True):
                if not is_torchscript(path):
                    raise value.mistake(
                        f"{path.name} is not TorchScript, so it needs a `network` and goes under `weights`"
                    )
            with self._weights[0].blamed(f"{paths[0].name} cannot be read"):
                first = torch.jit.load(paths[0], "cpu")
        else:
            component, first = components.network(network, trust, self._notes)
            folds = [component] * len(paths)
        evaluator: Config = {"_target_": "SupervisedEvaluator", "network": "@folds::0"}
        if paths[1:]:
            keys = _fold_keys(len(paths))
            evaluator = {"_target_": "EnsembleEvaluator", "networks": "@folds", "pred_keys": keys}
        evaluator |= {"inferer": "@inferer", "postprocessing": "@postprocessing"}
        evaluator |= {"val_data_loader": [], "val_handlers": [] if scripted else loaders}
        config = {"files": list(map(str, paths)), "folds": folds, "evaluator": evaluator}
        return config, first.eval()

    @torch.no_grad()
    def _signature(
        self, networks: Config, first: torch.nn.Module, inferer: Config
    ) -> tuple[list[int], int, OutputPath]:
        """Return an input's shape, the number of classes, and the scores' path in the output."""
        kernel = next((p for p in first.parameters() if p.ndim in (4, 5)), torch.zeros((1,) * 5))
        stated = networks["folds"][0] if isinstance(networks["folds"][0], dict) else {}
        inputs = stated.get("in_channels", kernel.shape[1])
        dims = stated.get("spatial_dims", kernel.ndim - 2)
        size = inferer.get("roi_size", 96)
        size = [n if n > 0 else 96 for n in (size if isinstance(size, list) else [size] * dims)]
        network = self._given["network"] or self._weights[0]
        at = self._given["window"] or network
        if len(size) != dims:
            hint = ", and spatial_dim for volumes" if dims == 2 else ""
            raise at.mistake(
                f"the network is {dims}-D, so the window needs a roi_size of {dims} sides{hint}"
            )
        with at.blamed(f"the network cannot run on a window of {size}"):
            sample = probes.small_input(first, (inputs, *size))
            returned = first(sample.clone())
        path, scores = self._scores(returned, sample, network)
        return [inputs, *size], int(scores.shape[1]), path

    def _scores(
        self, returned: Any, sample: torch.Tensor, at: YamlValue
    ) -> tuple[OutputPath, torch.Tensor]:
        """Return the one output that has the window's size. Of several, the user must name one."""
        tensors = dict(tensors_in(returned))
        fitting = {p: t for p, t in tensors.items() if t.shape[2:] == sample.shape[2:]}
        if not fitting:
            shapes = some([format_shape(t.shape[1:]) for t in tensors.values()]) or "no tensor"
            raise at.mistake(
                f"the network must return scores for each voxel, and for {format_shape(sample.shape[1:])} "
                f"it returns {shapes}"
            )
        by_name = {"/".join(map(str, path)): path for path in fitting}
        if not (stated := self._given["output"]) and len(fitting) == 1:
            return next(iter(fitting.items()))
        if isinstance(returned, torch.Tensor):
            raise stated.mistake("the network returns one tensor; remove this line")
        name = str(len(returned) - 1) if stated.text() == "-1" else stated.text()
        if not stated or name not in by_name:
            raise (stated or at).mistake(
                "if a network returns several tensors of the window's size, name the one that your "
                f"script takes, as in `output: {[*by_name][-1]}`. Here they are {', '.join(by_name)}."
            )
        return by_name[name], fitting[by_name[name]]

    def _chains(self, classes: int, folds: int) -> Config:
        pre = list(self._pre)
        post = components.chain(self._given["postprocessing"], PRED_KEY, 1, self._notes)
        post = post or _usual_postprocessing(classes)
        for at, name in enumerate(("LoadImaged", "EnsureChannelFirstd")):
            if all(step["_target_"] != name for step in pre):
                pre.insert(at, image_step(name))
        post = self._joined(post, classes, folds)
        return {"preprocessing": composed(pre), "postprocessing": composed(post)}

    def _joined(self, post: list[Config], classes: int, folds: int) -> list[Config]:
        """Return the steps with one that joins the folds. The steps before it run for each fold."""
        names, how = [step["_target_"] for step in post], self._given["ensemble"]
        kind = _JOINS[how.one_of("a kind of ensemble", _JOINS) if how else "mean"]
        join = next((at for at, name in enumerate(names) if name in _JOINS.values()), None)
        if folds == 1:
            if how or join is not None:
                at = how or self._given["postprocessing"]
                raise at.mistake("an ensemble needs a list of weights")
            return post
        if join is None:
            votes = kind == "VoteEnsembled" and "AsDiscreted" in names
            join = names.index("AsDiscreted") + 1 if votes else 0
            single = votes and post[join - 1].get("argmax") and not post[join - 1].get("to_onehot")
            post.insert(join, {"_target_": kind, **({"num_classes": classes} if single else {})})
        elif how and kind != names[join]:
            raise how.mistake(f"the postprocessing joins the folds by {names[join]}")
        keys = _fold_keys(folds)
        each = [step | {"keys": key} for step in post[:join] for key in keys]
        return [*each, post[join] | {"keys": keys, "output_key": PRED_KEY}, *post[join + 1 :]]

    def _image(self) -> Config:
        value = self._given["modality"]
        modality = value.text().upper() if value else "none"
        if value and modality not in _MODALITIES:
            raise value.unknown(value.text(), "a modality", _MODALITIES)
        names = [channel.text() for channel in self._given["channels"].items()]
        form = "hounsfield" if modality == "CT" else "magnitude"
        return {"modality": modality, "format": form, "channel_def": names}

    def _flips(self, dims: int) -> list[int]:
        if not (value := self._given["flips"]):
            return []
        axes = value.plain()
        axes = list(range(dims * axes)) if isinstance(axes, bool) else axes
        axes = list(axes) if isinstance(axes, list | tuple) else [axes]
        if not all(axis in range(dims) for axis in axes):
            raise value.mistake(f"flips takes the image's axes, as in {list(range(dims))}")
        return sorted(set(axes))


def _fold_keys(folds: int) -> list[str]:
    return [f"fold {fold}" for fold in range(folds)]


def _usual_postprocessing(classes: int) -> list[Config]:
    activation = {"softmax": True} if classes > 1 else {"sigmoid": True}
    choice = {"argmax": True} if classes > 1 else {"threshold": 0.5}
    back = pred_step("Invertd", **components.UNDO_ALL, nearest_interp=False)
    return [pred_step("Activationsd", **activation), back, pred_step("AsDiscreted", **choice)]


def _settings(whole: YamlValue) -> dict[str, YamlValue]:
    """Return the value of every setting. A setting that the file leaves out is null."""
    given = dict.fromkeys(_KEYS, replace(whole, node=yaml.ScalarNode("", ""))) | whole.entries()
    if (version := given["format_version"]) and version.text() != str(FORMAT_VERSION):
        raise version.mistake(
            f"this monai-triton reads format version {FORMAT_VERSION}, and not {version.text()}: upgrade it"
        )
    for key, value in given.items():
        if key == "network_def":
            raise value.mistake("this is a bundle's configuration; give `add` the bundle's folder")
        if key not in _KEYS:
            raise value.unknown(key, "a setting", _KEYS)
    return given
