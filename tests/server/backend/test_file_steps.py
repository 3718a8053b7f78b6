"""The file endpoint obeys the table of findings, like every other entrance."""

import gzip
import json

import nibabel
import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from monai_triton_server.adding.add import AddOptions, add
from tests.support import DEMO_BUNDLE, dice, serving


@pytest.mark.slow
def test_a_doubtful_file_is_refused_unless_the_request_accepts_it(flank, tmp_path):
    add(
        str(DEMO_BUNDLE),
        tmp_path / "models",
        AddOptions("a", check=False, file_endpoint=True),
        print,
    )

    def post(image, **parameters):
        content = np.frombuffer(image.to_bytes(), np.uint8)[None]
        file = grpc.InferInput("FILE", content.shape, "UINT8").set_data_from_numpy(content)
        reply = raw.infer("a_file", [file], parameters=parameters).as_numpy("OUTPUT0")
        return nibabel.Nifti1Image.from_bytes(gzip.decompress(reply.tobytes()))

    doubtful = {
        "no_orientation": nibabel.Nifti1Image(flank.voxels, None),
        "not_hounsfield": nibabel.Nifti1Image(flank.voxels + 1024, flank.affine),
    }
    doubtful["no_orientation"].header.set_zooms((2.25, 2.5, 4))
    with (
        serving(tmp_path / "models") as server,
        grpc.InferenceServerClient(server.grpc_url.split("://")[1]) as raw,
    ):
        assert (
            dice(post(nibabel.Nifti1Image(flank.voxels, flank.affine)).dataobj, flank.spleen) > 0.95
        )
        for code, image in doubtful.items():
            with pytest.raises(InferenceServerException, match=rf"\[code: {code}\]"):
                post(image)
            report = json.loads(post(image, accept=code).header.extensions[0].content)
            assert report["accepted"] == [code]
