"""However a run is split over ranks, its record is that of the whole model."""

import concurrent.futures
import functools
import zipfile

import pytest
import torch

import gradwalk
from tests.debug.compare.helpers import differing, recorded, wrong_by_the_engine
from tests.debug.compare.ports_program import PORTS
from tests.support import LOOPBACK, ROOT, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("ports"),
    pytest.mark.skipif(torch.__version__ < (2, 10), reason="needs FSDP2 and pipelines on the CPU"),
]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    @functools.cache
    def of(library, size):
        folder = tmp_path_factory.mktemp("records")

        def run(rank):
            program = ("-m", "tests.debug.compare.ports_program", library, size, rank, folder)
            return python(*program, cwd=ROOT, env=LOOPBACK | {"DS_ACCELERATOR": "cpu"}, check=False)

        with concurrent.futures.ThreadPoolExecutor(size) as pool:
            for done in list(pool.map(run, range(size))):
                assert done.returncode == 0, done.stderr[-3000:]
        recorded(folder / "reference.gw")
        return folder

    return of


@pytest.mark.parametrize(
    "library, size, name", [(*key, name) for key in PORTS for name in PORTS[key]]
)
def test_port(records, library, size, name):
    pytest.importorskip(library)
    folder = records(library, size)
    reference, right, broken = (
        folder / f"{each}.gw" for each in ("reference", f"{name}, right", f"{name}, broken")
    )
    assert (report := gradwalk.compare(reference, right)).ok, report
    report = gradwalk.compare(reference, broken)
    [group] = report.groups
    assert (group.stage, group.step, group.module) == ("backward", 1, "blocks.1.act"), report
    assert differing(report) == wrong_by_the_engine()
    with zipfile.ZipFile(reference) as one, zipfile.ZipFile(right) as many:
        assert one.getinfo("gradients.npy").file_size == many.getinfo("gradients.npy").file_size
