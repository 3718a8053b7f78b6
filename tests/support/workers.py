"""A program that shares one client with four workers. Run as a file, it imports no torch."""

import json
import multiprocessing
import os
import sys

import numpy as np

from monai_triton import Client


def segment(number):
    return client.segment(scans[number % len(scans)], affine=affine)


def start(*shared):
    global client, scans, affine
    client, scans, affine = shared


def main(url, transport, method, file, calls):
    stored = np.load(file)
    shared = (
        Client(url, model="bright", transport=transport, timeout=120),
        stored["scans"],
        stored["affine"],
    )
    start(*shared)
    expected = [segment(number).mask for number in range(len(scans))]
    own = {name for name in os.listdir("/dev/shm") if f"_{os.getpid()}_" in name}
    pool = multiprocessing.get_context(method).Pool(4, start, shared)
    workers = [process.pid for process in multiprocessing.active_children()]
    results = pool.map(segment, range(int(calls)), chunksize=1)
    pool.close()
    pool.join()
    if not (child := os.fork()):  # one that ends as a program does, with all its clean-up
        sys.exit(not np.array_equal(segment(1).mask, expected[1]))
    outcome = {
        "pids": [os.getpid(), child, *workers],
        "distinct": len({mask.tobytes() for mask in expected if mask.any()}),
        "right": sum(
            np.array_equal(r.mask, expected[n % len(scans)]) for n, r in enumerate(results)
        ),
        "transports": sorted({result.report["transport"] for result in results}),
        "child": os.waitpid(child, 0)[1],
        "parent": np.array_equal(segment(0).mask, expected[0]),
        "kept": own <= set(os.listdir("/dev/shm")),
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
