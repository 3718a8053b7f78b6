"""The real command, with pynetdicom as a sender and as a PACS that can be made to fail."""

import contextlib
import io
import json

import numpy as np
import pydicom
import pytest
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.association import Association

from benchmarks.peers import Node, associate, free_port, store
from benchmarks.serve import wait_until
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import seg_volume, write_series

QUIET_S = 0.7


class Pacs:
    def __init__(self):
        self.port, self.got, self.status = free_port(), [], lambda dataset: 0
        self.address = f"PACS@127.0.0.1:{self.port}"
        self._node = AE("PACS")
        self._node.supported_contexts = AllStoragePresentationContexts

    def start(self):
        handlers = [(evt.EVT_C_STORE, self._store)]
        self._node.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)

    def stop(self):
        self._node.shutdown()

    def _store(self, event):
        if not (status := self.status(event.dataset)):
            self.got.append(event.encoded_dataset())
        return status

    def of(self, files):
        """What it got for the study of those files."""
        study = header(files).StudyInstanceUID
        return [got for got in self.got if read(got).StudyInstanceUID == study]


def read(content):
    return pydicom.dcmread(io.BytesIO(content))


def header(files):
    return pydicom.dcmread(files[0])


def is_mask_of(content, phantom):
    whole = read(content).NumberOfFrames == phantom.voxels.shape[2]
    return whole and np.array_equal(seg_volume(io.BytesIO(content), phantom), phantom.spleen)


def send(node, files, title="SCANNER", end=Association.release):
    """The statuses. None if the call is rejected."""
    datasets = [f if isinstance(f, pydicom.Dataset) else pydicom.dcmread(f) for f in files]
    association = associate(node.port, datasets, title)
    if not association.is_established:
        return None
    statuses = {store(association, dataset) for dataset in datasets}
    end(association)
    return statuses


def listed(node, *arguments):
    lines = command("spool", node.spool, "--json", *arguments).stdout.splitlines()
    return [json.loads(line) for line in lines]


def reaches(node, files, state, **more):
    """Waits until the series of those files is in that state, and gives its line."""
    wanted = {"series_uid": header(files).SeriesInstanceUID, "state": state, **more}

    def line():
        return next((own for own in listed(node) if wanted.items() <= own.items()), None)

    with contextlib.suppress(TimeoutError):
        return wait_until(line)
    pytest.fail(f"{wanted} is not among {listed(node)}\n{node.said}")


@pytest.fixture(scope="module")
def pacs():
    pacs = Pacs()
    pacs.start()
    yield pacs
    pacs.stop()


@pytest.fixture(scope="module")
def new_node(server, pacs, tmp_path_factory):
    """No test may leave a traceback, or anything of its patient, in a node's log."""

    @contextlib.contextmanager
    def started(*options, url=server.grpc_url, send_to=pacs.address, rule=("--series=all",)):
        model = () if any(o.startswith("--model") for o in options) else ("--model=bright",)
        usual = (*model, *rule, f"--quiet-seconds={QUIET_S}")
        with Node(tmp_path_factory.mktemp("node"), url, send_to, *usual, *options) as node:
            yield node
        secrets = ("Traceback", "error:", "SECRET123", "ller^Jane", "1.2.826.", "Abdomen")
        assert not [text for text in secrets if text in node.said], node.said

    return started


@pytest.fixture(scope="module")
def node(new_node):
    with new_node() as node:
        yield node


@pytest.fixture
def series(tmp_path):
    """Writes a phantom's files, in the order of their slices."""
    folders = (tmp_path / f"series{number}" for number in range(100))
    return lambda phantom=None, **options: write_series(
        (phantom or block()).voxels, phantom.affine if phantom else AFFINE, next(folders), **options
    )
