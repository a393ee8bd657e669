"""The entry point of `pytest --gradwalk`.

Every pytest in the environment loads this, so it only declares the options and the marker.
"""

import pytest

from gradwalk._hosts import options

_MARKER = (
    "gradwalk(enabled=True, ignore=(), steps=3, strict=False, fail_on_warnings=False): "
    "how --gradwalk watches this test"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    """Declare --gradwalk and the options that go with it."""
    add = parser.getgroup("gradwalk", "missing gradients and failed backward passes").addoption
    add(
        "--gradwalk",
        action="store_true",
        help="watch each test's training, and fail those with findings",
    )
    options.add_for_reports(add, "--gradwalk-")
    options.add_for_watching(add, "--gradwalk-")


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker and, under --gradwalk, register the plugins that do the work."""
    config.addinivalue_line("markers", _MARKER)
    if not config.getoption("gradwalk"):
        return
    if int(pytest.__version__.partition(".")[0]) < 8:
        raise pytest.UsageError(f"--gradwalk needs pytest 8 or later, not {pytest.__version__}.")
    from gradwalk._hosts.pytest.watching import Summary, WatchPlugin

    config.pluginmanager.register(WatchPlugin(config), "gradwalk-watching")
    config.pluginmanager.register(Summary(), "gradwalk-summary")
