"""deploy/: linted, rendered and held to Kubernetes' schemas. No container engine runs them."""

import json
import os
import re

import kubernetes_validate
import pytest
import yaml

from benchmarks.serve import BIN
from monai_triton_server.embedded import wheel
from monai_triton_server.packing.targets import NEWEST
from tests.support import ROOT, run, tool
from tests.test_packing import write_archive

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/monai-triton"
SINCE = {"--http-max-input-size": "25.06", "--allow-client-shm": "26.04"}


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
    assert service["image"] == container(render())["image"] == f"monai-triton:{NEWEST}"
    dockerfile, kept = ((ROOT / n).read_text() for n in ("deploy/Dockerfile", ".dockerignore"))
    assert f"ARG TRITON={NEWEST}" in dockerfile
    for source in " ".join(re.findall(r"^COPY (.*) \S+$", dockerfile, re.M)).split():
        assert (ROOT / source).exists() and f"!{source}\n" in kept


@pytest.mark.parametrize("release", ["24.10", "25.06", "26.03", "26.04"])
def test_each_release_gets_its_flags(release, tmp_path):
    (tmp_path / "values.yaml").write_text(f"triton: {release}")  # a number, to YAML
    in_chart = container(render("--values", tmp_path / "values.yaml"))["args"][1:]
    # Bash's trace shows the command, which then fails for want of a tritonserver on PATH.
    environment = {"TRITON_RELEASE": release, "PATH": str(tmp_path)}
    trace = run(tool("bash"), "-x", DEPLOY / "serve.sh", env=environment, status=127).stderr
    assert re.search(r"exec tritonserver (.*)", trace)[1].split() == in_chart
    flags = {argument.split("=")[0] for argument in in_chart}
    assert flags & SINCE.keys() == {flag for flag, since in SINCE.items() if release >= since}
    usage = run(wheel.root() / "bin/tritonserver", "--help", env=wheel.environment(), status=None)
    known = set(re.findall(r"--[\w-]+", usage.stdout + usage.stderr))
    assert flags - known == flags & SINCE.keys()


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
