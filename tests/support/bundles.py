"""Small bundles for tests, and weights that make a network say something."""

import json
import shutil
from pathlib import Path
from unittest import mock

import torch
from monai.data import MetaTensor

from benchmarks.stock import StockBundle
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.runtimes.export import Exporter
from monai_triton_server.sources import find_source

TINY_UNET = {
    "_target_": "UNet",
    "spatial_dims": 3,
    "channels": [4, 8],
    "strides": [2],
    "norm": "batch",
}
SEGRESNET = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]}
WINDOWS = {"_target_": "SlidingWindowInferer", "roi_size": [32, 32, 32], "sw_batch_size": 2}


def image(target, **arguments):
    return {"_target_": target, "keys": "image", **arguments}


def pred(target, **arguments):
    return {"_target_": target, "keys": "pred", **arguments}


def invert(nearest):
    return pred("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=nearest)


def write_bundle(
    folder, pre, post, inferer=WINDOWS, inputs=1, classes=3, network=TINY_UNET, output=None
):
    (folder / "configs").mkdir(parents=True)
    config = {
        "network_def": network | {"in_channels": inputs, "out_channels": classes},
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [image("LoadImaged"), image("EnsureChannelFirstd"), *pre],
        },
        "inferer": inferer,
        "postprocessing": {"_target_": "Compose", "transforms": post},
    }
    names = {"channel_def": {str(i): f"organ {i}" for i in range(classes)}}
    (folder / "configs/inference.json").write_text(json.dumps(config))
    (folder / "configs/metadata.json").write_text(
        json.dumps({"network_data_format": {"outputs": {"pred": output or names}}})
    )
    return folder


def untrained(source):
    """The network as the configuration builds it."""
    parser = find_source(str(source), None, trust=True).bundle.parser()
    return parser.get_parsed_content("network_def").eval().requires_grad_(False)


def edit_config(bundle, **entries):
    """None removes an entry."""
    file = bundle / "configs/inference.json"
    config = json.loads(file.read_text()) | entries
    file.write_text(json.dumps({key: v for key, v in config.items() if v is not None}))
    return bundle


def loader(file, key="model", network="@network", **more):
    path = f"$@bundle_root + '/models/{file}'"
    return {"_target_": "CheckpointLoader", "load_path": path, "load_dict": {key: network}, **more}


def with_workflow(bundle, data="$[{'image': @scan}]", evaluator=(), **entries):
    """What `python -m monai.bundle run --scan FILE --output_dir DIR` needs, as the model zoo has it."""
    config = json.loads((bundle / "configs/inference.json").read_text())
    saver = pred("SaveImaged", output_dir="@output_dir", separate_folder=False)
    config["postprocessing"]["transforms"].append(saver)
    dataset = {"_target_": "Dataset", "data": data, "transform": "@preprocessing"}
    own = {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": {"_target_": "DataLoader", "dataset": dataset},
        "network": "@network",
        "inferer": "@inferer",
        "postprocessing": "@postprocessing",
        "val_handlers": [loader("model.pt"), {"_target_": "StatsHandler", "iteration_log": False}],
    }
    workflow = {
        "bundle_root": ".",
        "scan": "/nowhere.nii.gz",
        "output_dir": "$@bundle_root + '/eval'",
        "device": "$torch.device('cpu')",
        "network": "$@network_def.to(@device)",
        "evaluator": {key: v for key, v in (own | dict(evaluator)).items() if v is not None},
        "run": ["$@evaluator.run()"],
    }
    return edit_config(bundle, **config | workflow | entries)


def seed_weights(source, file, voxels, affine, seed=0):
    """Random weights, with the last bias set so that each class wins somewhere on this scan."""
    torch.manual_seed(seed)
    network = untrained(source)
    stock = StockBundle(find_source(str(source), None, trust=True), network)
    sample = stock._pre({stock._key: MetaTensor(voxels.astype("f"), affine=torch.tensor(affine))})[
        stock._key
    ]
    size = getattr(stock._inferer, "roi_size", None) or sample.shape[1:]
    size = [min(n, 64) if "Swin" not in type(network).__name__ else n for n in size]
    sample = sample[..., sample.shape[-1] // 2] if len(size) < sample.ndim - 1 else sample
    window = torch.nn.functional.interpolate(sample.as_tensor()[None], size)
    scores = network(window)[0].flatten(1)
    bias = [
        p
        for name, p in network.named_parameters()
        if name.endswith("bias") and p.shape == scores.shape[:1]
    ][-1]
    bias -= scores.median(1).values
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), file)
    return file


def quick_bundle(folder, network=TINY_UNET | {"norm": "instance"}, inferer=WINDOWS):
    """One that `add` exports in a moment, with two sets of weights: its own, and `other.pt`."""
    scale = image("ScaleIntensityRanged", a_min=-200, a_max=200, b_min=-3, b_max=3, clip=True)
    pre = [image("Orientationd", axcodes="RAS"), scale]
    write_bundle(folder, pre, [pred("AsDiscreted", argmax=True)], inferer, network=network)
    (folder / "models").mkdir()
    for seed, file in enumerate(("models/model.pt", "other.pt")):
        torch.manual_seed(seed)
        torch.save(untrained(folder).state_dict(), folder / file)
    return folder


def bright_bundle(folder):
    """Its one label is every voxel above 50, so the right mask of any scan is known."""
    network = {"_target_": "monai.networks.blocks.Convolution", "spatial_dims": 3}
    network |= {"kernel_size": 1, "conv_only": True}
    names = {"channel_def": {"0": "background", "1": "spleen"}}
    pre, post = [image("Orientationd", axcodes="RAS")], [pred("AsDiscreted", argmax=True)]
    write_bundle(folder, pre, post, classes=2, network=network, output=names)
    weights = {
        "conv.weight": torch.tensor([0.0, 1]).reshape(2, 1, 1, 1, 1),
        "conv.bias": torch.tensor([0.0, -50]),
    }
    (folder / "models").mkdir()
    torch.save(weights, folder / "models/model.pt")
    return folder


def as_format_1(version):
    """Rewrite a pipeline's version as the first release recorded it, with no digest of its network."""
    record = json.loads((version / "export.json").read_text())
    keys = ("weights", "network_version", "half_on_gpu", "stride", "rewrites", "probe_shape")
    (version / "export.json").write_text(
        json.dumps({"format_version": 1} | {key: record[key] for key in keys})
    )


_export, _exported = Exporter.export, {}


def _export_once(exporter, network, file):
    weights = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
    key = (file.name, exporter.plan.parts[0].tiling, repr(network), weights)
    if key not in _exported:
        _exported[key] = _export(exporter, network, file), file.read_bytes()
    result, content = _exported[key]
    file.write_bytes(content)
    return result


def add_quick(bundle, models, name="a", other=False, **options):
    """`add` for tests of what it stores: each network is exported once. Returns what it said."""
    said, weights = [], bundle / "other.pt" if other else None
    with mock.patch.object(Exporter, "export", _export_once):
        add(
            str(bundle),
            models,
            AddOptions(name, weights=weights, check=False, **options),
            said.append,
        )
    return "\n".join(said)


def cut(file):
    file.write_bytes(file.read_bytes()[:-200])


def checkout_models(folder):
    """A copy of `models/` as git has it, whatever has been downloaded into this checkout."""
    written = ("model.pt", "export.json", "*.tar.gz", "[2-9]", "monai_triton_progress")
    ignored = shutil.ignore_patterns(*written, "__pycache__")
    return shutil.copytree(Path(__file__).parents[2] / "models", folder, ignore=ignored)
