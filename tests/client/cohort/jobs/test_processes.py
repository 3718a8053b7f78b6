"""Real processes fill one folder, and some are killed. The result must be that of one job."""

import contextlib
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc

from benchmarks.serve import BIN
from tests.support import lacking, run, save_nifti, tool
from tests.support.cohort import block, masks, volume_ml
from tests.support.study import column, write_manifest

AT_ONCE = 2


def requests(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url.split("://")[1]) as raw:
        (stats,) = raw.get_inference_statistics("bright").model_stats
    return stats.inference_stats.success.count + stats.inference_stats.fail.count


@contextlib.contextmanager
def mounted(folder, count):
    """FUSE mounts of a folder. As on separate nodes, each has its own locks and its own caches."""
    with contextlib.ExitStack() as stack:
        mounts = [folder.with_name(f"node{number}") for number in range(count)]
        for mount in mounts:
            mount.mkdir()
            if run(tool("bindfs"), "--no-allow-other", folder, mount, status=None).returncode:
                lacking("FUSE cannot mount here")
            stack.callback(run, "fusermount", "-uz", mount)
        yield mounts


@pytest.mark.parametrize(
    ("jobs", "cases", "killed", "nodes"),
    [
        pytest.param(3, 24, [1], 0, marks=pytest.mark.ci),
        pytest.param(8, 200, [3, 6], 0, marks=pytest.mark.slow),
        pytest.param(8, 200, [3, 6], 4, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_jobs_at_once_of_which_some_are_killed_give_what_one_job_gives(
    server, tmp_path, jobs, cases, killed, nodes
):
    scans = {f"c{n:03}": block(n % 100, slices=20 + n // 100) for n in range(cases)}
    lines = [(name, save_nifti(scan, tmp_path / f"{name}.nii.gz")) for name, scan in scans.items()]
    manifest = write_manifest(tmp_path / "cases.csv", ("case", "image"), *lines)
    call = [BIN / "monai-triton", "segment", "--manifest", manifest, "--url", server.grpc_url]
    call += ["--model=bright", f"--jobs={AT_ONCE}", "--transport=wire"]
    before = requests(server)
    run(*call, "-o", one := tmp_path / "one")
    probes = requests(server) - before - cases  # with which a job asks what the model is
    (shared := tmp_path / "shared").mkdir()

    with contextlib.ExitStack() as stack:
        places = stack.enter_context(mounted(shared, nodes)) if nodes else [shared]

        def start(shard, node):
            own = [f"--shard={shard}/{jobs}", "-o", places[node % len(places)] / "out"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = stack.enter_context(subprocess.Popen([*call, *own], **pipes))
            stack.callback(process.kill)
            return process

        def kill(shard):
            """Once it has done as many cases as its number says."""
            printed, victim = "", running[shard]
            for line in victim.stdout:
                if (printed := printed + line).count("_mask.nii.gz") == shard:
                    victim.kill()
            assert victim.wait() == -signal.SIGKILL, printed
            running[shard] = start(shard, shard + 1)
            return printed

        before = requests(server)
        running = {shard: start(shard, shard) for shard in range(1, jobs + 1)}
        with ThreadPoolExecutor() as pool:
            said = "".join(pool.map(kill, killed))
        for process in running.values():
            said += process.stdout.read()
            assert process.wait() == 0, said

    out, sent = shared / "out", requests(server) - before - probes * (jobs + len(killed))
    assert cases <= sent <= cases + AT_ONCE * len(killed)
    made = re.findall(r"(?<!\(done earlier\)) -> \S+/(c\d+)_mask", said)
    assert len(made) == len(set(made)) >= cases - AT_ONCE * len(killed)
    assert column(out, "volume_ml") == {name: str(volume_ml(scan)) for name, scan in scans.items()}
    assert masks(out) == masks(one) and not (out / "set_aside").exists()
    for name in ("results.csv", "provenance.json", "index.html"):
        assert (out / name).read_bytes() == (one / name).read_bytes(), name
    left = {path.name for path in (out / ".monai-triton").iterdir() if path.is_dir()}
    assert left == {"masks", "records"}
    print(f"{sent} requests for {cases} cases")
