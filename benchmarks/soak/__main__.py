"""`make soak`. It ends with status 1 if a promise is broken."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import program
from benchmarks.serve import Serve
from benchmarks.soak import SoakError, require
from benchmarks.soak.finding import finding
from benchmarks.soak.growth import growth
from benchmarks.soak.kills import kills
from benchmarks.soak.load import load
from benchmarks.soak.node import node_under_fire
from benchmarks.soak.refusals import refusals
from benchmarks.soak.rerun import rerun
from benchmarks.soak.space import space
from benchmarks.tables import ROOT, Results, machine
from monai_triton.rpc.region import SHM_FOLDER
from monai_triton_server.adding.add import add_spleen

_LIMIT_S = 40 * 60


def soak(work: Path, results: Results, *, short: bool) -> None:
    """Run each part, and then check that /dev/shm is as it was."""
    repository, before = work / "models", set(os.listdir(SHM_FOLDER))
    add_spleen(repository, "demo", lambda _: None, check=False)
    results.add("setup", machine())
    with Serve(repository, work / "server.log") as server:
        results.add("load", load(server, 80 if short else 1000))
        results.add("kills", kills(server, work))
        results.add("space", space(server, repository, work))
        results.add("refusals", refusals(server.grpc_url, work, short=short))
        results.add("rerun", rerun(server, work))
        if program("Orthanc") and program("storescu"):
            count, node_kills = (12, 3) if short else (50, 10)
            results.add("node", node_under_fire(server, work / "node", count, node_kills))
        else:
            require(not os.environ.get("MONAI_TRITON_REQUIRE_TOOLS"), "Orthanc and DCMTK are there")
            print("The DICOM node was NOT tried, since that needs Orthanc and DCMTK's storescu.")
    if not short:
        results.add("finding", finding(work, 300))
        results.add("growth", growth(repository))
    left = [name for name in set(os.listdir(SHM_FOLDER)) - before if "monai" in name]
    require(not left, f"a clean stop leaves nothing in {SHM_FOLDER}: {left}")
    print(f"Every promise held, and {SHM_FOLDER} holds nothing of ours.")


def main() -> None:
    """Run in a temporary folder, and exit with an error if a promise is broken."""
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument(
        "--short", action="store_true", help="80 requests; no long scans, few files, 12 series"
    )
    parser.add_argument(
        "--publish", action="store_true", help="rewrite docs/reference/reliability.md"
    )
    options = parser.parse_args()
    results = Results(
        ROOT / "build/soak", ROOT / "docs/reference/reliability.md" if options.publish else None
    )
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"error: not done after {_LIMIT_S} s"))
    signal.alarm(_LIMIT_S)
    try:
        with tempfile.TemporaryDirectory(prefix="soak-") as work:
            soak(Path(work), results, short=options.short)
    except SoakError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
