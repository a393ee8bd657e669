import concurrent.futures

import pytest

from tests.debug.frameworks.distributed_program import CHECKS
from tests.support import LOOPBACK, ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("gloo") / "store"

    def run(rank):
        program = ("-m", "tests.debug.frameworks.distributed_program", rank, rendezvous)
        return python(*program, cwd=ROOT, env=LOOPBACK, check=False)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(run, (0, 1)))


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_on_two_ranks(ranks, check):
    for rank in ranks:
        assert check in rank.stdout.split(), rank.stderr[-3000:]
