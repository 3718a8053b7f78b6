"""deploy/: linted, rendered and held to Kubernetes' schemas. No container engine runs them."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import kubernetes_validate
import psutil
import pytest
import tritonclient.grpc
import yaml

from benchmarks.serve import BIN
from monai_triton_server.embedded import wheel
from monai_triton_server.packing.pack import OWN_PACKAGES_FIRST
from monai_triton_server.packing.targets import NEWEST
from tests.server.packing.test_packing import write_archive
from tests.support import ROOT, plain_triton, run, tool
from tests.support.cohort import command

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/monai-triton"
SINCE = {"--http-max-input-size": "25.06", "--allow-client-shm": "26.04"}
SMALL_CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [1] } output { name: "y" data_type: TYPE_FP32 dims: [1] }
"""
SMALL_MODEL = "class TritonPythonModel:\n    def execute(self, requests): pass\n"
ARCHIVE_PARAMETER = """parameters {
  key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/monai.tar.gz" }
}"""


def render(*arguments):
    said = run(tool("helm"), "template", "ct", CHART, "--kube-version=1.31.0", *arguments).stdout
    objects = {item["kind"]: item for item in yaml.safe_load_all(said) if item}
    for kind in objects.keys() - {"PodMonitor"}:
        kubernetes_validate.validate(objects[kind], "1.31", strict=True)
    return objects


def container(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]


def test_the_files_pass_their_linters_and_name_one_release():
    run(tool("helm"), "lint", "--strict", CHART)
    run(BIN / "hadolint", DEPLOY / "Dockerfile")
    said = run(tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json")
    service = json.loads(said.stdout)["services"]["triton"]
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    assert service["ipc"] == service["pid"] == "host"
    assert service["image"] == container(render())["image"] == f"monai-triton:{NEWEST}"
    dockerfile, kept = ((ROOT / n).read_text() for n in ("deploy/Dockerfile", ".dockerignore"))
    assert f"ARG TRITON={NEWEST}" in dockerfile
    for source in " ".join(re.findall(r"^COPY (.*) \S+$", dockerfile, re.M)).split():
        assert (ROOT / source).exists() and f"!{source}\n" in kept


@pytest.mark.parametrize(
    ("name", "module"), [("gateway", "web.gateway.app"), ("node", "node.service")]
)
def test_the_command_takes_each_services_arguments_and_its_files_are_in_a_volume(name, module):
    call = ("--file", DEPLOY / "compose.yaml", "--profile", name, "config", "--format=json")
    said = run(
        tool("docker-compose"),
        *call,
        env=os.environ | {"SEND_TO": "PACS@pacs:104", "ALLOW_CALLER": "PACS"},
    )
    service = json.loads(said.stdout)["services"][name]
    with mock.patch(f"monai_triton.{module}.serve") as serve:
        command(*service["command"][1:])
    settings, (port,), (volume,) = serve.call_args.args[1], service["ports"], service["volumes"]
    assert (port["host_ip"], port["target"]) == ("127.0.0.1", settings.port)
    assert volume["target"] == str(settings.spool if name == "node" else settings.folder)
    assert name in re.search(r"/src\[(.*)\]", (DEPLOY / "Dockerfile").read_text())[1]


def started(tmp_path, environment, *flags, gpus=""):
    """The flags that serve.sh gives. tests/cuda_stand_in has it start the real server."""
    (programs := tmp_path / "bin").mkdir(exist_ok=True)
    scripts = {"tritonserver": 'echo "$@"'} | ({"nvidia-smi": f"echo '{gpus}'"} if gpus else {})
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    for name in ("grep", "tee", "wc"):
        if not (programs / name).exists():
            (programs / name).symlink_to(tool(name))
    environment = environment | {"PATH": f"{programs}:{BIN}", "TMPDIR": str(tmp_path)}
    said = run(tool("bash"), DEPLOY / "serve.sh", *flags, env=environment, cwd=tmp_path)
    assert not said.stderr
    return said.stdout.split()


def pod_environment(*arguments):
    triton = container(render(*arguments))
    assert triton["args"] == ["serve-models"]
    return {variable["name"]: variable["value"] for variable in triton["env"]}


@pytest.mark.parametrize("release", ["24.10", "25.06", "26.03", "26.04"])
def test_each_release_gets_its_flags_and_a_pod_no_shared_memory(release, tmp_path):
    (tmp_path / "values.yaml").write_text(f"triton: {release}")  # a number, to YAML
    in_pod = started(tmp_path, pod_environment("--values", tmp_path / "values.yaml"))
    in_docker = started(tmp_path, {"TRITON_RELEASE": release})
    assert in_pod == [flag.replace("shm=true", "shm=false") for flag in in_docker]
    assert ("--allow-client-shm=true" in in_docker) == (release >= "26.04")
    flags = {argument.split("=")[0] for argument in in_pod}
    assert flags & SINCE.keys() == {flag for flag, since in SINCE.items() if release >= since}
    usage = run(wheel.root() / "bin/tritonserver", "--help", env=wheel.environment(), status=None)
    known = set(re.findall(r"--[\w-]+", usage.stdout + usage.stderr))
    assert flags - known == flags & SINCE.keys()


def test_the_script_makes_the_repository_absolute_and_sizes_each_gpus_pool(repository, tmp_path):
    environment = {"TRITON_RELEASE": "24.10", "MODEL_REPOSITORY": "models"}
    pool = 64 * 2**20 + 16 * 96**3 * 3 * 4

    def pools(*more):
        path, *flags = started(tmp_path, environment, *more, gpus="0\n1")
        assert path == f"--model-repository={repository}"
        return [int(flag.partition(":")[2]) for flag in flags[:3]]

    assert pools() == [pool, pool, 0]
    for config in repository.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace("count: 1", "count: 1 gpus: [1]"))
    assert pools() == [0, pool, 0] and pools("--model-control-mode=poll") == [pool, pool, 0]
    chosen = pod_environment("--set", "cudaPoolBytes=4000000000")
    assert "--cuda-memory-pool-byte-size=1:4000000000" in started(
        tmp_path, environment | chosen, gpus="0\n1"
    )


@pytest.mark.parametrize("absolute", [False, True])
def test_a_relative_repository_is_lost_while_triton_unpacks_an_archive(tmp_path, absolute):
    for name, extra in (("packed", ARCHIVE_PARAMETER), ("plain", "")):
        (tmp_path / "models" / name / "1").mkdir(parents=True)
        (tmp_path / "models" / name / "config.pbtxt").write_text(SMALL_CONFIG + extra)
        (tmp_path / "models" / name / "1/model.py").write_text(SMALL_MODEL)
    # A pipe keeps Triton in the middle of unpacking for as long as the test needs.
    os.mkfifo(archive := tmp_path / "models/packed/monai.tar.gz")
    repository = tmp_path / "models" if absolute else "models"
    with (
        plain_triton(repository, tmp_path, "--model-control-mode=explicit") as (url, process),
        tritonclient.grpc.InferenceServerClient(url[7:]) as raw,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(raw.load_model, "packed")
        with archive.open("wb"):
            unpacking_in = psutil.Process(process.pid).cwd()
            failure = pool.submit(raw.load_model, "plain").exception()
    shutil.rmtree(re.match(r"/tmp/python_env_\w+", unpacking_in)[0], ignore_errors=True)
    assert (failure is None) == absolute, failure


def test_no_page_or_script_gives_triton_a_relative_repository():
    pages = [ROOT / "README.md", *ROOT.glob("*.sh"), *ROOT.glob("notebooks/*.ipynb")]
    pages += [
        f for part in ("docs", "deploy") for f in (ROOT / part).rglob("*.*") if f.suffix != ".png"
    ]
    given = [
        m
        for f in pages
        for m in re.findall(r"\bmodel[-_]repository[= :]+\"?([\w$/.]+)", f.read_text())
    ]
    assert len(given) > 3 and set(given) <= {"$PWD/models", "$repository", "/models"}


def test_the_archives_packages_come_before_those_of_the_images_pythonpath(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    for folder in (site, tmp_path):
        (folder / "numpy.py").write_text("print(__file__)")

    def imported():
        command = (tmp_path / "env/bin/python", "-c", "import numpy")
        return run(*command, env={"PYTHONPATH": str(tmp_path)}).stdout.strip()

    assert imported() == str(tmp_path / "numpy.py")
    (site / "monai-triton.pth").write_text(OWN_PACKAGES_FIRST)
    assert imported() == str(site / "numpy.py")


def test_an_upgrade_needs_no_spare_gpu_and_the_archive_has_its_storage():
    plain = render()
    deployment = plain["Deployment"]["spec"]
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert "runtimeClassName" not in deployment["template"]["spec"]
    assert container(plain)["resources"]["requests"]["ephemeral-storage"] == "12Gi"
    chosen = render("--set", "runtimeClassName=nvidia,strategy.type=Recreate")["Deployment"]["spec"]
    assert chosen["template"]["spec"]["runtimeClassName"] == "nvidia"
    assert chosen["strategy"] == {"type": "Recreate"}


def test_the_image_is_not_built_without_weights_and_a_fitting_archive(repository):
    def check(folder, status):
        environment = os.environ | {"TRITON_RELEASE": "26.07", "MODEL_REPOSITORY": str(folder)}
        return run(DEPLOY / "serve.sh", "--check", env=environment, status=status).stderr

    assert "download_model_repo" in check(repository / "spleen_seg", 1)
    assert "make env TRITON=26.07" in check(repository, 1)
    for release, status in (("24.10", 1), ("26.07", 0)):
        stamp = json.dumps({"triton": release}).encode()
        write_archive(repository / "spleen_seg/monai.tar.gz", {"bin/monai-triton.json": stamp})
        check(repository, status)


def test_the_chart_has_a_gpu_memory_and_a_probe_that_works(server):
    objects = render()
    triton, volumes = (
        container(objects),
        objects["Deployment"]["spec"]["template"]["spec"]["volumes"],
    )
    assert triton["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "24Gi"}
    shm = next(m["name"] for m in triton["volumeMounts"] if m["mountPath"] == "/dev/shm")
    assert next(v for v in volumes if v["name"] == shm)["emptyDir"]["medium"] == "Memory"
    probe = triton["livenessProbe"]["exec"]["command"]
    assert "alive" in run(*probe, env=os.environ | {"MONAI_TRITON_URL": server.grpc_url}).stdout


def test_the_charts_options():
    options = "gpus=0,autoscaling.enabled=true,metrics.podMonitor=true,repositoryClaim=models"
    objects = render("--set", options)
    assert set(objects) == {"Deployment", "Service", "HorizontalPodAutoscaler", "PodMonitor"}
    assert "replicas" not in objects["Deployment"]["spec"]
    assert "nvidia.com/gpu" not in container(objects)["resources"]["limits"]
    assert "/models" in [mount["mountPath"] for mount in container(objects)["volumeMounts"]]
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
    assert target == objects["Deployment"]["metadata"]["name"]
