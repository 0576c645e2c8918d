"""`pytest --framekiln-bundle DIR`: a bundle's checks as tests. Every pytest run imports this, so it imports little."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from ..artifacts.errors import Error

if TYPE_CHECKING:
    from ..runtime.model import Model


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("framekiln").addoption
    add("--framekiln-bundle", action="append", default=[], metavar="DIR", help="Test this bundle. May be repeated.")
    add("--framekiln-device", metavar="DEVICE", help="Where to run it: cpu, cuda or cuda:N.")
    add("--framekiln-against", metavar="MODEL", help="Also compare it with this checkpoint's eager model.")
    add("--framekiln-baseline", metavar="DIR", help="Also compare it with this earlier bundle.")
    add("--framekiln-max-slowdown", type=float, metavar="PERCENT", help="How much slower than the baseline it may be.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "framekiln: a check of a bundle given with --framekiln-bundle")
    for option, needed in (("against", "bundle"), ("baseline", "bundle"), ("max-slowdown", "baseline")):
        if config.getoption(f"--framekiln-{option}") is not None and not config.getoption(f"--framekiln-{needed}"):
            raise pytest.UsageError(f"--framekiln-{option} needs --framekiln-{needed}.")


class _BundleTest(pytest.Item):
    """`find_faults` gives a line for each thing that is wrong."""

    def __init__(self, *, find_faults: Callable[[], list[str]], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._find_faults = find_faults
        self.add_marker("framekiln")

    def runtest(self) -> None:
        try:
            faults = self._find_faults()
        except Error as error:
            faults = [str(error)]
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if excinfo.errisinstance(pytest.fail.Exception) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Any, None, str]:
        return self.path, None, self.name


@pytest.hookimpl(tryfirst=True)  # before -k and -m choose among them
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    for bundle in config.getoption("--framekiln-bundle"):
        for name, find_faults in _tests(config, bundle):
            test = f"{name}[{bundle}]"
            item = _BundleTest.from_parent(session, name=test, nodeid=f"framekiln::{test}", find_faults=find_faults)
            items.append(item)
            config.hook.pytest_itemcollected(item=item)


def _tests(config: pytest.Config, bundle: str) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    device, against, baseline, slowdown = (
        config.getoption(f"--framekiln-{option}") for option in ("device", "against", "baseline", "max-slowdown")
    )
    yield "files", partial(_files, bundle)
    yield "golden", partial(_verified, bundle, device, None)
    if against is not None:
        yield "against", partial(_verified, bundle, device, against)
    if baseline is not None:
        yield "baseline", partial(_compared, baseline, bundle, device, slowdown)


def _files(bundle: str) -> list[str]:
    from ..artifacts.bundle import Bundle

    Bundle.open(bundle).check_files()
    return []


def _verified(bundle: str, device: str | None, against: str | None) -> list[str]:
    from ..aot.verify import describe, verify

    return [describe(check) for check in verify(bundle, device, against=against) if not check.passed]


def _compared(baseline: str, bundle: str, device: str | None, slowdown: float | None) -> list[str]:
    from ..aot.diff import diff

    return diff(baseline, bundle, device, max_slowdown=slowdown, seconds=0 if slowdown is None else 1).failures


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "framekiln_bundle" in metafunc.fixturenames and (bundles := metafunc.config.getoption("--framekiln-bundle")):
        metafunc.parametrize("framekiln_bundle", bundles, indirect=True, scope="session")


@pytest.fixture(scope="session")
def framekiln_bundle(request: pytest.FixtureRequest) -> str:
    """Each bundle given with --framekiln-bundle, in turn. With none, the test is skipped."""
    if not hasattr(request, "param"):
        pytest.skip("needs --framekiln-bundle")
    return request.param


@pytest.fixture(scope="session")
def framekiln_model(framekiln_bundle: str, pytestconfig: pytest.Config) -> "Model":
    """That bundle, loaded."""
    from ..runtime.model import load

    return load(framekiln_bundle, pytestconfig.getoption("--framekiln-device"))
