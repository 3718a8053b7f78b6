"""The models that people already serve, called as their published clients call them."""

import io
import json
import os
import re
import shlex
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.http
from monai import transforms
from monai.networks.nets import DenseNet121, SegResNet, UNet
from PIL import Image

from benchmarks.perf_analyzer import perf_analyzer
from benchmarks.serve import Serve
from monai_triton import Client, ScanError, ServerError
from monai_triton.finding.reading import read_scan
from monai_triton_server.adding.add import AddOptions, add, add_spleen
from tests.support import ROOT, dice, lacking, run, save_nifti, serving
from tests.support.cohort import command


def call(server, model, name, array, datatype, output):
    with tritonclient.http.InferenceServerClient(
        server.http_url[7:], network_timeout=600
    ) as client:
        tensor = tritonclient.http.InferInput(name, array.shape, datatype).set_data_from_numpy(
            array
        )
        return client.infer(
            model, [tensor], outputs=[tritonclient.http.InferRequestedOutput(output)]
        ).as_numpy(output)


def label_of(server, model, file):
    return call(
        server,
        model,
        "INPUT0",
        np.array([[file.read_bytes()]], dtype=np.bytes_),
        "BYTES",
        "OUTPUT0",
    )


def small_classifier(dims, inputs, classes):
    """Its flatten makes it depend on the order of the image's axes."""
    torch.manual_seed(0)
    convolution, pool = (
        getattr(torch.nn, f"Conv{dims}d"),
        getattr(torch.nn, f"AdaptiveAvgPool{dims}d"),
    )
    layers = [
        convolution(inputs, 2, 5, 2),
        pool(3),
        torch.nn.Flatten(),
        torch.nn.Linear(2 * 3**dims, classes),
    ]
    layers[-1].weight.data *= 20
    return torch.nn.Sequential(*layers).eval().requires_grad_(False)


def picture(file, seed, shape):
    coarse = np.random.default_rng(seed).integers(0, 255, (4, 5, *shape[2:]), np.uint8)
    Image.fromarray(coarse).resize(shape[1::-1]).save(file)
    return file


@pytest.mark.ci
class TestClassifiers:
    @pytest.fixture(scope="class")
    @classmethod
    def networks(cls):
        return {
            "mednist_class": small_classifier(2, 1, 6),
            "monai_covid": small_classifier(3, 1, 1),
            "breast_density": small_classifier(2, 3, 4),
        }

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, networks, tmp_path_factory):
        folder = tmp_path_factory.mktemp("recipes")
        for name, network in networks.items():
            file = folder / f"{name}.ts"
            torch.jit.script(network).save(file)
            if name == "monai_covid":  # as it is published
                with tarfile.open(folder / "covid.tar.gz", "w:gz") as archive:
                    archive.add(file, "covid19_model.ts")
                file = folder / "covid.tar.gz"
            add(
                name,
                folder / "models",
                AddOptions(weights=file, check=name == "mednist_class"),
                print,
            )
        with serving(folder / "models") as server:
            yield server

    def test_mednist(self, server, networks, tmp_path):
        names = ["AbdomenCT", "BreastMRI", "CXR", "ChestCT", "Hand", "HeadCT"]
        chain = transforms.Compose(
            [transforms.LoadImage(ensure_channel_first=True), transforms.ScaleIntensity()]
        )
        files = [picture(tmp_path / f"{seed}.jpeg", seed, (64, 48 + seed)) for seed in range(4)]
        said = command(
            "classify",
            *files,
            "--model",
            "mednist_class",
            "--url",
            server.grpc_url,
            "--json",
        )
        for file, line in zip(files, said.stdout.splitlines(), strict=True):
            expected = networks["mednist_class"](chain(file)[None])[0].softmax(0)
            assert label_of(server, "mednist_class", file).tolist() == [
                names[expected.argmax()].encode()
            ]
            assert json.loads(line)["probabilities"] == pytest.approx(
                dict(zip(names, expected.tolist(), strict=True)), abs=1e-5
            )

    def test_one_bad_file_in_a_batch_fails_alone_and_nothing_is_left_on_disk(
        self, server, tmp_path
    ):
        good, tiny = picture(tmp_path / "a.jpg", 0, (64, 64)).read_bytes(), io.BytesIO()
        Image.new("L", (3, 3)).save(tiny, "PNG")
        before = set(Path(tempfile.gettempdir()).iterdir())
        with (
            Client(server.grpc_url, model="mednist_class") as client,
            ThreadPoolExecutor(12) as pool,
        ):
            answers = [
                pool.submit(client.classify, f)
                for f in [good, b"junk", good[:400], tiny.getvalue(), *[good] * 8] * 3
            ]
            assert [isinstance(a.exception(), ScanError) for a in answers] == [
                False,
                True,
                True,
                True,
                *[False] * 8,
            ] * 3
        assert max(a.result().report["batch_size"] for a in answers if not a.exception()) > 1
        assert set(Path(tempfile.gettempdir()).iterdir()) == before

    def test_covid(self, server, networks, flank, tmp_path):
        file = save_nifti(flank, tmp_path / "ct.nii.gz")
        chain = transforms.Compose(
            [
                transforms.LoadImage(ensure_channel_first=True),
                transforms.ScaleIntensityRange(-1000, 500, 0, 1, clip=True),
                transforms.CropForeground(margin=5, allow_smaller=True),
                transforms.Resize((192, 192, 64)),
            ]
        )
        positive = networks["monai_covid"](chain(file)[None]).sigmoid().item()
        assert label_of(server, "monai_covid", file).tolist() == [
            b"COVID Positive" if positive > 0.5 else b"COVID Negative"
        ]
        with Client(server.http_url) as client:
            assert client.classify(file, model="monai_covid").probabilities[
                "COVID Positive"
            ] == pytest.approx(positive, abs=1e-5)
        assert (
            "alive" in command("probe", "--model", "monai_covid", "--url", server.grpc_url).stdout
        )

    def test_breast_density(self, server, networks, tmp_path):
        check_breast_density(server, networks["breast_density"], tmp_path)


def check_breast_density(server, network, folder):
    file = picture(folder / "breast.jpg", 1, (340, 280, 3))
    steps = [
        transforms.LoadImage(),
        transforms.EnsureChannelFirst(channel_dim=2),
        transforms.ScaleIntensity(),
        transforms.Resize((299, 299)),
    ]
    batch = transforms.Compose(steps)(file)[None].as_tensor()
    expected = network(batch)
    assert np.allclose(
        call(server, "breast_density", "input__0", batch.numpy(), "FP32", "output__0"),
        expected,
        atol=1e-3,
    )
    with Client(server.grpc_url, model="breast_density_pipeline") as client:
        found = client.classify(file).probabilities
    assert found == pytest.approx(
        dict(zip("ABCD", expected[0].sigmoid().tolist(), strict=True)), abs=1e-5
    )
    return np.abs(list(found.values()) - expected[0].sigmoid().numpy()).max()


# What torchvision builds when the bundle asks for pretrained weights, without the download.
INCEPTION = """
import torch
from monai.networks.nets import TorchVisionFCModel
torch.manual_seed(0)
network = TorchVisionFCModel(
    "inception_v3", 4, pool=None, use_conv=False, transform_input=True, init_weights=False
)
with torch.no_grad():
    torch.optim.swa_utils.update_bn([pictures := torch.rand(4, 3, 299, 299)], network)
torch.save(network.eval().requires_grad_(False).state_dict(), "weights.pt")
torch.jit.trace(network, pictures[:1]).save("traced.pt")
"""


@pytest.mark.slow
def test_breast_density_with_its_own_inception(data, tmp_path):
    if not (folder := ROOT / "build/torchvision").is_dir():
        lacking("torchvision is not installed: make oracles")
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(folder)}}
    run(sys.executable, "-c", INCEPTION, **there)
    for source in ("breast_density", data / "zoo-configs/breast_density_classification"):
        run(
            "monai-triton-server",
            "add",
            source,
            "--weights=weights.pt",
            "--repository=models",
            **there,
        )
    network = torch.jit.load(tmp_path / "traced.pt")
    with Serve(tmp_path / "models", tmp_path / "log") as server, Client(server.grpc_url) as client:
        print("probabilities apart by", check_breast_density(server, network, tmp_path))
        recipe, zoo = (
            client.classify(tmp_path / "breast.jpg", model=f"breast_density_{n}")
            for n in ("pipeline", "classification")
        )
    assert recipe.probabilities == pytest.approx(zoo.probabilities, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dims", "classes"), [("mednist_class", 2, 6), ("monai_covid", 3, 1)]
)
def test_the_classifiers_take_a_densenets_state_dict(tmp_path, name, dims, classes):
    torch.save(
        DenseNet121(spatial_dims=dims, in_channels=1, out_channels=classes).state_dict(),
        tmp_path / "w.pt",
    )
    said = run(
        "monai-triton-server",
        "add",
        name,
        "--weights",
        tmp_path / "w.pt",
        "--repository",
        tmp_path / "models",
    )
    assert "probabilities agree within" in said.stdout


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_lv_segmentation(flank, tmp_path, real):
    torch.manual_seed(0)
    if real:
        network = (
            SegResNet(out_channels=1, init_filters=16, dropout_prob=0.2)
            .eval()
            .requires_grad_(False)
        )
        torch.save(network.state_dict(), tmp_path / "weights.pt")
    else:
        network = torch.nn.Conv3d(1, 1, 1).requires_grad_(False)
        network.load_state_dict(
            {"weight": torch.full((1,) * 5, 100.0), "bias": torch.tensor([-4.7])}
        )
        torch.jit.script(network).save(tmp_path / "weights.pt")
    add("lv_segmentation", tmp_path / "models", AddOptions(weights=tmp_path / "weights.pt"), print)
    resized = transforms.Resize((256, 256, 24))(flank.voxels[None].astype("f"))
    batch = transforms.ScaleIntensityRange(20, 1200, 0, 1, clip=True)(resized)[None].as_tensor()
    expected = network(batch)
    with Serve(tmp_path / "models", tmp_path / "log") as server, Client(server.grpc_url) as client:
        logits = call(server, "lv_segmentation", "input__0", batch.numpy(), "FP32", "output__0")
        mask = client.segment(
            flank.voxels, affine=flank.affine, model="lv_segmentation_pipeline"
        ).mask
    assert np.allclose(logits, expected, atol=1e-3)
    assert dice(mask, transforms.Resize(flank.voxels.shape)(expected[0].sigmoid())[0] > 0.5) > 0.999
    assert real or dice(mask, flank.voxels > 75) > 0.9


def tutorial_mask(network, voxels):
    steps = [
        transforms.ScaleIntensityRange(-57, 164, 0, 1, clip=True),
        transforms.CropForeground(),
        transforms.Resize((224,) * 3),
    ]
    scores = network(transforms.Compose(steps)(voxels[None].astype("f"))[None])[0]
    return transforms.KeepLargestConnectedComponent([1])(transforms.AsDiscrete(argmax=True)(scores))


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_the_tutorials_pair(request, flank, tmp_path, real):
    if real:
        data = request.getfixturevalue("data")
        weights = data / "weights/tutorial_unet.state.pt"
        network = UNet(
            3, 1, 2, (8, 16, 32, 32, 64), (2, 2, 2, 2), num_res_units=2, norm="batch"
        ).eval()
        network.requires_grad_(False).load_state_dict(torch.load(weights))
        voxels = read_scan(data / "data/dicom/abdomen_512x512x109").voxels[::-1, ::-1]  # LPS to RAS
    else:
        network, voxels, weights = (
            torch.nn.Conv3d(1, 2, 1).requires_grad_(False),
            flank.voxels,
            tmp_path / "models.zip",
        )
        network.load_state_dict(
            {"weight": torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1), "bias": torch.tensor([0.6, 0])}
        )
        with zipfile.ZipFile(weights, "w") as archive:
            archive.writestr(
                "triton_models/segmentation_3d/1/model.pt",
                torch.jit.script(network).save_to_buffer(),
            )
    add_spleen(tmp_path / "models", str(weights), print, tutorial=True, check=real)
    with Serve(tmp_path / "models", tmp_path / "log") as server, Client(server.grpc_url) as client:
        mask, contour = (
            call(server, "spleen_seg", "INPUT0", voxels[None].astype("f"), "FP32", n)
            for n in ("MASK", "CONTOUR")
        )
        air = call(
            server, "spleen_seg", "INPUT0", np.full((1, 9, 9, 9), -1000, "f"), "FP32", "MASK"
        )
        with pytest.raises(ServerError, match="not on the scan's grid"):
            client.segment(voxels)
        if real:
            command = f"-m spleen_seg -u {server.http_url[7:]} --input-data zero"
            command += ' --shape "INPUT0":512,512,114 --shared-memory system'
            try:
                perf_analyzer(shlex.split(command))
            except RuntimeError as error:  # on a busy CPU, too few requests fall in its 5 s windows
                assert "stable measurement" in str(error)
            statuses = re.findall(r"status=(\w+) shape=512x512x114|status=(?!ok)", server.said)
            assert len(statuses) > 5 and set(statuses) == {"ok"}
    assert mask.dtype == contour.dtype == np.float32
    assert mask.shape == air.shape == (1, 1, 224, 224, 224) and not air.any()
    print("Dice", score := dice(mask[0], tutorial_mask(network, voxels)))
    assert score >= 0.999
    assert np.array_equal(contour[0], transforms.LabelToContour()(mask[0].copy()))
