import textwrap

import pytest

from tests.hosts.support import LOOP


@pytest.fixture
def script(tmp_path):
    def write(code, name="train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(code))
        return tmp_path / name

    return write


@pytest.fixture
def loop(script):
    """Writes a program that may call LOOP's train()."""
    return lambda code: script(LOOP + textwrap.dedent(code))
