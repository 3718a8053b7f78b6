"""The guide to clusters, run as it stands on a SLURM of one node."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest

from benchmarks.serve import BIN, wait_until
from tests.server.cli.jobs import assert_whole, gated, let_through, write_cases
from tests.support import ROOT, free_port, run
from tests.support.study import column, read_table

CASES = 200
PATH = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
# The node claims more than the machine has, so that two of the guide's tasks run at once.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={top}/munge.socket
StateSaveLocation={top}/state
SlurmdSpoolDir={top}/spool
SlurmctldPidFile={top}/slurmctld.pid
SlurmdPidFile={top}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost CPUs=8 RealMemory=65536
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def shell(tmp_path):
    """Runs commands in `tmp_path`, for a SLURM that listens on the loopback address alone."""
    programs = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
    if os.getuid() or not all(shutil.which(name, path=PATH) for name in programs):
        pytest.skip("it needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for its sockets
        (top / "slurm.conf").write_text(CONFIG.format(top=top, ports=(free_port(), free_port())))
        variables = os.environ | {"PATH": PATH, "SLURM_CONF": str(top / "slurm.conf")}
        log = stack.enter_context((tmp_path / "daemons.log").open("w"))

        def shell(code):
            return run("bash", "-ec", code, cwd=tmp_path, env=variables).stdout

        def daemon(command):
            # SLURM listens at the address of the host's name.
            words = ("unshare", "--uts", "sh", "-ec", f"hostname localhost; exec {command}")
            process = subprocess.Popen(words, cwd=top, env=variables, stdout=log, stderr=log)
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)
            return psutil.Process(process.pid)

        shell(f"mkdir {top}/state {top}/spool; mungekey --keyfile={top}/key")
        files = f"--key-file={top}/key --pid-file={top}/munge.pid --seed-file={top}/seed"
        daemon(f"munged --foreground --force --socket={top}/munge.socket {files}")
        wait_until((top / "munge.socket").exists)
        daemons = [daemon("slurmctld -D"), daemon("slurmd -D")]
        wait_until(lambda: "idle\n" in shell("sinfo --noheader --format=%T || true"), 60)
        sockets = [each for own in daemons for each in own.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        stack.callback(wait_until, lambda: not shell("squeue --noheader"), 120)
        stack.callback(shell, "scancel --partition=all")
        yield shell


@pytest.mark.slow
@pytest.mark.long
def test_the_guides_array_with_two_tasks_killed_equals_one_job(shell, bright_repository, tmp_path):
    def logs(job="*"):
        return "".join(file.read_text() for file in tmp_path.glob(f"slurm-{job}.out"))

    def submitted(code):
        shell(code)
        wait_until(lambda: not shell("squeue --noheader"), 800)

    page = (ROOT / "docs/guides/cluster.md").read_text()
    check, script, submit, some_again = re.findall(r"^```\w+\n(.*?)^```", page, re.S | re.M)
    (tmp_path / "segment.sbatch").write_text(script)
    write_cases(tmp_path, CASES), gated(bright_repository, tmp_path)
    assert shell(check).count("take ") == CASES

    for task in (3, 5):
        let_through(tmp_path, 10, task)
    shell(submit)
    for task, how in ((3, ""), (5, "--batch --signal=KILL")):
        wait_until(lambda task=task: logs(f"1_{task}").count("_mask.nii.gz") == 10, 800)
        shell(f"scancel {how} 1_{task}")
    submitted("")
    assert "note:" in logs("1_3") and "note:" not in logs("1_5")  # only one could end in good order
    errors = Counter(column(tmp_path / "results", "error").values())
    assert errors[""] == CASES - 2 * 15 and errors.total() == CASES
    assert not re.search(r"^(\[.*\] )?(error|Warning|Traceback)", logs("1_*"), re.M)

    for gate in tmp_path.glob("gate_*"):
        gate.unlink()
    submitted(some_again)
    submitted(submit)
    assert logs().count("Starting Triton") == 8 + 2
    segmented = re.findall(r"(c\d+): .*(?<!\(done earlier\)) -> ", logs())
    assert sorted(segmented) == sorted(f"c{number}" for number in range(CASES))
    assert_whole(tmp_path / "results", CASES)

    shell("monai-triton-server run --manifest cases.csv --repository models -o alone")
    shell("monai-triton measure alone")
    for name in ("results.csv", "measures.csv"):
        tables = [read_table(tmp_path / folder / name) for folder in ("results", "alone")]
        assert tables[0] == tables[1] and len(tables[0]) == CASES
