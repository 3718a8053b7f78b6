"""Digests of files, and the cache that spares reading a file twice."""

import os
import time

from monai_triton.core.digests import current_digest, file_digest, sha256

# The examples of FIPS 180-2, appendix B.
OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
OF_A_MILLION_AS = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"


def test_digests_are_those_of_the_standard(tmp_path):
    (file := tmp_path / "a").write_bytes(b"a" * 10**6)
    assert (sha256(b"abc"), file_digest(file)) == (OF_ABC, OF_A_MILLION_AS)


def test_a_file_is_read_again_after_a_change_that_keeps_its_size_and_time(tmp_path):
    (file := tmp_path / "a").write_bytes(b"cba")
    before = file.stat()
    assert current_digest(file) != OF_ABC
    time.sleep(0.02)  # a file system's clock is coarse
    file.write_bytes(b"abc")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert current_digest(file) == OF_ABC
