"""What a user is told when the hub fails. Its client is replaced by a mock, so nothing here uses the network."""

import warnings
from unittest import mock

import pytest
from huggingface_hub import errors
from support import NANO

from framekiln.artifacts.errors import Error, HubError
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.recipes.source import Source


def answer(kind, status):
    return kind(f"{status} Error.\nMore.", response=mock.Mock(status_code=status, headers={}))


def not_downloaded(cause):
    """How the client reports any failure but a 401 or a 404."""
    error = errors.LocalEntryNotFoundError("An error happened while trying to locate the file on the Hub.")
    error.__cause__ = cause
    return error


class Hub:
    """Holds Nano's fixture. With a `fault`, it supplies only what is in the cache."""

    def __init__(self, snapshot):
        self.snapshot = snapshot
        self.files = {path.name: path for path in (NANO / "checkpoint").iterdir()}
        self.lists = True
        self.fault = None

    def list(self, repository, revision):
        if not self.lists:
            raise answer(errors.HfHubHTTPError, 429)
        return list(self.files)

    def download(self, repository, file, revision):
        if not (self.snapshot / file).exists():
            if self.fault:
                raise self.fault
            if file not in self.files:
                raise answer(errors.RemoteEntryNotFoundError, 404)
            self.cache(file)
        return str(self.snapshot / file)

    def cache(self, *files):
        for file in files:
            (self.snapshot / file).symlink_to(self.files[file])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub.download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", hub.list)
    return hub


def read_nano():
    return prepare("acme/nano", Options(codec="none", context=256))


@pytest.mark.parametrize("lists", [True, False])
def test_a_model_is_read_with_or_without_the_listing(hub, lists):
    hub.lists = lists
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert read_nano().files["tokenizer.model"] == hub.files["tokenizer.model"].read_bytes()
    with pytest.raises(Error, match=r"has no absent\.json"):
        Source("acme/nano").need("absent.json")


@pytest.mark.parametrize("cached", [[], ["pytorch_model.bin"], ["tokenizer.model"]], ids=str)
@pytest.mark.filterwarnings("ignore:The hub is out of reach")
def test_an_outage_is_not_taken_for_a_missing_file(hub, cached):
    hub.cache("config.json", *cached)
    hub.lists = False
    hub.fault = not_downloaded(ConnectionError("Connection reset"))
    with pytest.raises(HubError, match=r"could not supply .*\(Connection reset\)\. Check the connection"):
        read_nano()


def test_an_earlier_download_serves_in_an_outage(hub):
    hub.cache(*hub.files)
    hub.lists = False
    hub.fault = not_downloaded(answer(errors.HfHubHTTPError, 503))
    with pytest.warns(UserWarning, match=r"out of reach \(503 Error\)"):
        assert read_nano().plan.family == "moss-tts-nano"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (answer(errors.GatedRepoError, 401), "gated.*huggingface.co/acme/nano.*hf auth login"),
        (answer(errors.GatedRepoError, 403), "gated.*Ask for access"),
        (answer(errors.RepositoryNotFoundError, 401), "no such repository, or it is private.*hf auth login"),
        (answer(errors.HfHubHTTPError, 401), "denied.*HF_TOKEN"),
        (not_downloaded(answer(errors.HfHubHTTPError, 403)), "denied.*HF_TOKEN"),
    ],
)
@pytest.mark.parametrize("cached", [[], ["config.json"]], ids=str)
@pytest.mark.parametrize("lists", [True, False])
def test_a_refusal_says_how_to_log_in(hub, fault, message, cached, lists):
    hub.cache(*cached)
    hub.lists = lists
    hub.fault = fault
    with pytest.raises(HubError, match=message):
        read_nano()
