"""`pytest --framekiln-bundle DIR`: a bundle's checks as tests. Every pytest run imports this, so it imports little."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from ..artifacts.errors import Error

if TYPE_CHECKING:
    from ..runtime.model import Model

_EVAL_OPTIONS = ("eval", "max-wer", "texts", "voice", "transcript", "language", "asr")  # any of them adds the test
_AGAINST_OPTIONS = ("adapter", "weights", "recipe")
_DIFF_OPTIONS = ("max-slowdown", "tolerance", "codec-tolerance", "allow-loss", "expect-baseline")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("framekiln").addoption
    add("--framekiln-bundle", action="append", default=[], metavar="DIR", help="Test this bundle. May be repeated.")
    add("--framekiln-expect", action="append", metavar="DIGEST", help="Its digest: one for each bundle, in order.")
    add("--framekiln-device", metavar="DEVICE", help="Where to run it: cpu, cuda or cuda:N.")
    add("--framekiln-against", metavar="MODEL", help="Also compare it with this checkpoint's eager model.")
    add("--framekiln-adapter", action="append", metavar="MODEL[:WEIGHT]", help="A LoRA to merge into that checkpoint.")
    add("--framekiln-weights", metavar="FILE", help="That checkpoint's weights, where it holds several.")
    add("--framekiln-recipe", metavar="FILE.py", help="Your own recipe for that checkpoint.")
    add("--framekiln-baseline", metavar="DIR", help="Also compare it with this earlier bundle.")
    add("--framekiln-expect-baseline", metavar="DIGEST", help="The baseline's digest.")
    add("--framekiln-tolerance", type=float, metavar="ERROR", help="On its logits' relative error from the baseline's.")
    add("--framekiln-codec-tolerance", type=float, metavar="ERROR", help="The same, for its codec.")
    add("--framekiln-allow-loss", action="append", metavar="KIND", help="What it may lack, such as bucket or target.")
    add("--framekiln-max-slowdown", type=float, metavar="PERCENT", help="How much slower than the baseline it may be.")
    add("--framekiln-eval", action="store_true", default=None, help="Also judge its speech against the baseline's.")
    add("--framekiln-max-wer", type=float, metavar="FRACTION", help="Also hold its word error rate to this bound.")
    add("--framekiln-texts", metavar="FILE", help="What it speaks for that, one text on each line.")
    add("--framekiln-voice", metavar="CLIP", help="The sound file or saved voice that it speaks in.")
    add("--framekiln-transcript", metavar="TEXT", help="What that clip says.")
    add("--framekiln-language", metavar="LANGUAGE", help="The language of the texts. Default: English.")
    add("--framekiln-asr", metavar="MODEL", help="The Whisper model that listens.")
    add("--framekiln-markdown", metavar="FILE", help="Write a summary for a pull request.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "framekiln: a check of a bundle given with --framekiln-bundle")
    needs = dict.fromkeys(("against", "baseline", "expect", "markdown", *_EVAL_OPTIONS), "bundle")
    needs |= dict.fromkeys(_DIFF_OPTIONS, "baseline") | dict.fromkeys(_AGAINST_OPTIONS, "against")
    for option, needed in needs.items():
        if _option(config, option) is not None and not _option(config, needed):
            raise pytest.UsageError(f"--framekiln-{option} needs --framekiln-{needed}.")
    if _evaluates(config) and _option(config, "baseline") is None and _option(config, "max-wer") is None:
        raise pytest.UsageError("Judging speech needs --framekiln-baseline or --framekiln-max-wer to judge it by.")
    if not _option(config, "bundle"):
        return
    from ..aot.comparison.pytest_summary import Summary

    try:
        _check_digests(config)
        if not hasattr(config, "workerinput"):  # pytest-xdist's workers send their reports to this process
            config.pluginmanager.register(Summary(_option(config, "markdown")))
    except Error as error:
        raise pytest.UsageError(str(error)) from error


def _check_digests(config: pytest.Config) -> None:
    from ..artifacts.bundle import parse_digest

    digests = _option(config, "expect") or []
    if digests and len(digests) != len(_option(config, "bundle")):
        raise Error("Give --framekiln-expect once for each --framekiln-bundle, in the same order.")
    if digests and len(set(_option(config, "bundle"))) < len(digests):
        raise Error("One bundle is given twice, and can have only one digest. Give it once.")
    for digest in (*digests, _option(config, "expect-baseline")):
        if digest is not None:
            parse_digest(digest)


def _expected(config: pytest.Config, bundle: str) -> str | None:
    digests = _option(config, "expect")
    return digests[_option(config, "bundle").index(bundle)] if digests else None


def _option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"--framekiln-{name}")


def _evaluates(config: pytest.Config) -> bool:
    return any(_option(config, name) is not None for name in _EVAL_OPTIONS)


class _Outcome(NamedTuple):
    faults: list[str]  # a line for each thing that is wrong
    figures: str = ""  # for the end of pytest's report, whether it passed or not
    markdown: str = ""


class _BundleTest(pytest.Item):
    def __init__(self, *, check: Callable[[], _Outcome], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._check = check
        self.add_marker("framekiln")

    def runtest(self) -> None:
        try:
            outcome = self._check()
        except Error as error:
            outcome = _Outcome([str(error)])
        shown = {"framekiln_figures": outcome.figures, "framekiln_markdown": outcome.markdown}
        self.user_properties += [(name, value) for name, value in shown.items() if value]
        if outcome.faults:
            pytest.fail("\n".join(outcome.faults), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if excinfo.errisinstance(pytest.fail.Exception) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Any, None, str]:
        return self.path, None, self.name


@pytest.hookimpl(tryfirst=True)  # before -k and -m choose among them
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    for bundle in config.getoption("--framekiln-bundle"):
        for name, check in _tests(config, bundle):
            test = f"{name}[{bundle}]"
            item = _BundleTest.from_parent(session, name=test, nodeid=f"framekiln::{test}", check=check)
            items.append(item)
            config.hook.pytest_itemcollected(item=item)


def _tests(config: pytest.Config, bundle: str) -> Iterator[tuple[str, Callable[[], _Outcome]]]:
    against = _option(config, "against")
    yield "files", partial(_files, config, bundle)
    yield "golden", partial(_verified, config, bundle, None)
    if against is not None:
        yield "against", partial(_verified, config, bundle, against)
    if _option(config, "baseline") is not None:
        yield "baseline", partial(_compared, config, bundle)
    if _evaluates(config):
        yield "speech", partial(_evaluated, config, bundle)


def _keywords(config: pytest.Config, bundle: str, *names: str) -> dict[str, Any]:
    """Those of these options that were given, as the library names them, with the device and the bundle's digest."""
    given = {name.replace("-", "_"): _option(config, name) for name in ("device", *names)}
    return {name: value for name, value in given.items() if value is not None} | {"expect": _expected(config, bundle)}


def _files(config: pytest.Config, bundle: str) -> _Outcome:
    from ..artifacts.bundle import Bundle

    Bundle.open(bundle, _expected(config, bundle)).check_files()
    return _Outcome([])


def _verified(config: pytest.Config, bundle: str, against: str | None) -> _Outcome:
    from ..aot.verify import verify

    parts = () if against is None else _AGAINST_OPTIONS
    checks = verify(bundle, against=against, **_keywords(config, bundle, *parts))
    return _Outcome([str(check) for check in checks if not check.passed])


def _compared(config: pytest.Config, bundle: str) -> _Outcome:
    from ..aot.comparison import summary
    from ..aot.diff import diff

    seconds = 0 if _option(config, "max-slowdown") is None else 1
    found = diff(_option(config, "baseline"), bundle, seconds=seconds, **_keywords(config, bundle, *_DIFF_OPTIONS))
    cause = summary.cause_lines(found.cause)
    faults = [f"{failure}\n    {detail}" for failure, detail in found.details.items()]
    figures = [f"{check.name}: {summary.spell_figure(check)}" for check in found.numerics]
    figures += ["{}: {} ms became {} ms ({})".format(*row) for row in summary.speed_rows(found)]
    return _Outcome(faults and faults + cause, "\n".join(figures + cause + found.notes), summary.as_markdown(found))


def _evaluated(config: pytest.Config, bundle: str) -> _Outcome:
    from ..aot.evaluation.evaluate import evaluate

    names = ("texts", "voice", "transcript", "language", "asr", "baseline", "expect-baseline", "max-wer")
    found = evaluate(bundle, **_keywords(config, bundle, *names))
    figures = f"word error rate {found.word_error_rate:.1%}"
    if found.baseline is not None:
        figures += f", and the baseline's {found.baseline.word_error_rate:.1%}"
    return _Outcome(found.failures, figures)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "framekiln_bundle" in metafunc.fixturenames and (bundles := metafunc.config.getoption("--framekiln-bundle")):
        metafunc.parametrize("framekiln_bundle", bundles, indirect=True, scope="session")


@pytest.fixture(scope="session")
def framekiln_bundle(request: pytest.FixtureRequest) -> str:
    """Each bundle given with --framekiln-bundle, in turn. With none, the test is skipped."""
    if not hasattr(request, "param"):
        pytest.skip("needs --framekiln-bundle")
    if _expected(request.config, request.param) is not None:  # a test may load it for itself
        _files(request.config, request.param)
    return request.param


@pytest.fixture(scope="session")
def framekiln_model(framekiln_bundle: str, pytestconfig: pytest.Config) -> "Model":
    """That bundle, loaded."""
    from ..runtime.model import load

    return load(framekiln_bundle, **_keywords(pytestconfig, framekiln_bundle))
