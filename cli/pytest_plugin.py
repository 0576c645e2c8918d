"""`pytest --framekiln-bundle DIR`: a bundle's checks as tests. Every pytest run imports this, so it imports little."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from ..artifacts.errors import Error

if TYPE_CHECKING:
    from ..runtime.model import Model

_EVAL_OPTIONS = ("eval", "max-wer", "texts", "voice", "transcript", "language", "asr")  # any of them adds the test


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("framekiln").addoption
    add("--framekiln-bundle", action="append", default=[], metavar="DIR", help="Test this bundle. May be repeated.")
    add("--framekiln-device", metavar="DEVICE", help="Where to run it: cpu, cuda or cuda:N.")
    add("--framekiln-against", metavar="MODEL", help="Also compare it with this checkpoint's eager model.")
    add("--framekiln-baseline", metavar="DIR", help="Also compare it with this earlier bundle.")
    add("--framekiln-max-slowdown", type=float, metavar="PERCENT", help="How much slower than the baseline it may be.")
    add("--framekiln-eval", action="store_true", default=None, help="Also judge its speech against the baseline's.")
    add("--framekiln-max-wer", type=float, metavar="FRACTION", help="Also hold its word error rate to this bound.")
    add("--framekiln-texts", metavar="FILE", help="What it speaks for that, one text on each line.")
    add("--framekiln-voice", metavar="CLIP", help="The sound file or saved voice that it speaks in.")
    add("--framekiln-transcript", metavar="TEXT", help="What that clip says.")
    add("--framekiln-language", metavar="LANGUAGE", help="The language of the texts. Default: English.")
    add("--framekiln-asr", metavar="MODEL", help="The Whisper model that listens.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "framekiln: a check of a bundle given with --framekiln-bundle")
    needs = dict.fromkeys(("against", "baseline", *_EVAL_OPTIONS), "bundle") | {"max-slowdown": "baseline"}
    for option, needed in needs.items():
        if _option(config, option) is not None and not _option(config, needed):
            raise pytest.UsageError(f"--framekiln-{option} needs --framekiln-{needed}.")
    if _evaluates(config) and _option(config, "baseline") is None and _option(config, "max-wer") is None:
        raise pytest.UsageError("Judging speech needs --framekiln-baseline or --framekiln-max-wer to judge it by.")


def _option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"--framekiln-{name}")


def _evaluates(config: pytest.Config) -> bool:
    return any(_option(config, name) is not None for name in _EVAL_OPTIONS)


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
    device = _option(config, "device")
    against = _option(config, "against")
    baseline = _option(config, "baseline")
    yield "files", partial(_files, bundle)
    yield "golden", partial(_verified, bundle, device, None)
    if against is not None:
        yield "against", partial(_verified, bundle, device, against)
    if baseline is not None:
        yield "baseline", partial(_compared, baseline, bundle, device, _option(config, "max-slowdown"))
    if _evaluates(config):
        yield "speech", partial(_evaluated, bundle, config)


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


def _evaluated(bundle: str, config: pytest.Config) -> list[str]:
    from ..aot.evaluation.evaluate import evaluate

    names = ("texts", "voice", "transcript", "language", "asr", "baseline", "device")
    options = {name: _option(config, name) for name in names}
    return evaluate(bundle, max_wer=_option(config, "max-wer"), **options).failures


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
