"""Reading from a Hub that misbehaves."""

import random
from contextlib import closing

import pytest
from huggingface_hub import close_session, constants

from covey.errors import CoveyError, Fault
from covey.models.hub import HubFiles, search
from tests.support.hub import REVISION, MockHub

DATA = random.Random(0).randbytes(1_000_000)


@pytest.fixture
def waits():
    return []


@pytest.fixture
def files(hub, waits):
    (hub.repository("acme/Data") / "a b.bin").write_bytes(DATA)
    return HubFiles("acme/Data", wait=lambda seconds: seconds and waits.append(seconds))


@pytest.mark.parametrize("fault", ["stall_at", "cut_at"])
def test_a_broken_reply_goes_on_from_where_it_broke(hub, files, fault, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    setattr(hub, fault, 400_000)
    assert files.read("a b.bin", 10, len(DATA) - 10) == DATA[10:]
    assert [request.range for request in hub.requests[1:]] == ["bytes=10-999999", "bytes=409610-999999"]
    assert all(f"/resolve/{REVISION}/" in request.path for request in hub.requests[1:])


def test_busy_and_failing_servers_are_tried_again_ever_more_slowly(hub, files, waits):
    hub.statuses = [429, 503, 500]
    assert files.read("a b.bin", 0, 5) == DATA[:5]
    assert waits == [7, 7, 7]  # as advised
    hub.is_gone, waits[:] = True, []
    with pytest.raises(CoveyError, match="Cannot reach the Hub") as refusal:
        files.read("a b.bin", 0, 5)
    assert (refusal.value.fault, waits) == (Fault.UNAVAILABLE, [0.2, 0.5, 1, 2, 4, 8, 15, 30])


@pytest.mark.parametrize("cut_at", [None, 300_000])
def test_a_server_that_ignores_range_is_read_once(hub, files, cut_at):
    hub.ignores_range, hub.cut_at = True, cut_at
    assert files.size("a b.bin") == len(DATA)
    for start in (500_000, 0, 900_000, 250_000):
        assert files.read("a b.bin", start, 100_000) == DATA[start : start + 100_000]
    assert len(hub.requests) <= 3 + bool(cut_at)  # the listing, the first try, and the stream


def test_the_token_goes_to_the_hub_and_not_to_where_it_redirects(hub, files, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    with closing(MockHub(hub.root)) as storage:
        hub.redirect_to = storage
        assert [files.read("a b.bin", start, 5) for start in (0, 5)] == [DATA[:5], DATA[5:10]]
        assert [request.token for request in hub.requests[1:]] == ["Bearer hf_secret"]
        storage.statuses = [403]  # the signed address has expired
        assert files.read("a b.bin", 10, 5) == DATA[10:15]
        assert [request.token for request in storage.requests] == [None] * 4
        storage.statuses = [500] * 99
        with pytest.raises(CoveyError, match="status 500") as refusal:
            files.read("a b.bin", 0, 1)
        assert "secret" not in str(refusal.value)


def test_a_proxy_is_used(hub, files, monkeypatch):
    monkeypatch.setenv("http_proxy", hub.url)
    monkeypatch.setenv("no_proxy", "")
    with closing(MockHub(hub.root)) as direct:
        monkeypatch.setattr(constants, "ENDPOINT", direct.url)
        close_session()
        try:
            assert HubFiles("acme/Data").names == ["a b.bin"]
        finally:
            close_session()
        assert not direct.requests


def test_gated_missing_and_unreachable_repositories_each_have_their_message(hub, files):
    hub.gated.add("acme/Data")
    with pytest.raises(CoveyError, match="acme/Data is gated"):
        files.size("a b.bin")
    with pytest.raises(CoveyError, match="acme/Absent was not found"):
        HubFiles("acme/Absent")
    hub.is_gone = True
    with pytest.raises(CoveyError, match=r"Cannot reach the Hub at 127\.0\.0\.1"):
        HubFiles("acme/Data", wait=lambda seconds: None)


def test_listed_names_that_lead_elsewhere_are_dropped(hub, files):
    hub.extra_names = ["../../Other/resolve/main/x.gguf", "/etc/x.gguf"]
    assert HubFiles("acme/Data").names == ["a b.bin"]


def test_search_prefers_gguf_repositories(hub, files):
    (hub.repository("acme/Data-GGUF") / "x.gguf").touch()
    (hub.repository("acme/Other") / "model.safetensors").touch()
    assert [[each["id"] for each in search(query, 5)] for query in ("data", "other")] == [
        ["acme/Data-GGUF"],
        ["acme/Other"],
    ]
