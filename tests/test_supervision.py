"""Runners that fail, nodes that die, and memory budgets."""

import re
import signal
from pathlib import Path

import openai
import pytest

from tests.support.nodes import eventually, is_gone
from tests.support.tiny_models import widen_feed_forward, write_gguf


def diagnostics(node):
    return "\n".join(line for each in node.state()["runners"].values() for line in each["RunnerFailed"]["diagnostics"])


def test_a_native_abort_becomes_runner_failed_with_the_last_log_lines(pair):
    # llama.cpp asserts that a model with a sliding window has a layer that uses it.
    write_gguf(pair.models / "aborts.gguf", "gemma3", settings={"attention.sliding_window_pattern": [False] * 12})
    with pytest.raises(openai.InternalServerError, match=r"SIGABRT.*GGML_ASSERT"):
        pair.nodes[1].chat("local/aborts")
    assert "GGML_ASSERT" in diagnostics(pair.nodes[1])
    assert pair.nodes[1].reply("local/tiny")


def test_a_file_that_llama_cpp_refuses_gives_its_reason(pair):
    write_gguf(pair.models / "lacking.gguf", "llama", edit=lambda tensors: tensors.pop("blk.2.attn_norm.weight"))
    with pytest.raises(openai.BadRequestError, match=r"blk\.2\.attn_norm\.weight"):
        pair.nodes[0].chat("local/lacking")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_runner_ends_open_replies_and_the_next_request_starts_afresh(pair, victim):
    node = pair.nodes[0]
    node.place("local/slow", nodes=2)
    stream = node.chat("local/slow", stream=True, max_tokens=None)
    next(stream)
    pair.nodes[victim].runners()[0].kill()
    with pytest.raises(openai.APIError, match=f"{pair.nodes[victim].name} was ended by SIGKILL"):
        list(stream)
    eventually(lambda: not any(each.runners() for each in pair.nodes))
    assert node.reply("local/slow", max_tokens=2)
    assert len(node.state()["instances"]) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_no_runner_outlives_its_node(cluster, how):
    write_gguf(cluster.models / "slow.gguf", "llama", **widen_feed_forward(16384))
    first, second = cluster.start(), cluster.start()
    first.place("local/slow", nodes=2)
    stream = first.chat("local/slow", stream=True, max_tokens=None)
    next(stream)
    (runner,) = second.runners()
    second.process.send_signal(how)
    eventually(lambda: is_gone(runner))
    with pytest.raises(openai.APIError, match="node2"):
        list(stream)
    assert first.reply("local/slow", max_tokens=2)
    assert second.process.wait() == (0 if how == signal.SIGTERM else -how)


def peak_resident_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="peak memory is read from /proc")
def test_uneven_budgets_are_kept_and_halved_ones_refused(cluster):
    write_gguf(cluster.models / "large.gguf", "llama", layers=220, settings={"context_length": 16384})
    budgets = [720 << 20, 480 << 20, 240 << 20]
    nodes = [cluster.start("--memory-limit", f"{budget}B") for budget in budgets]
    body = {"model_id": "local/large", "context_length": 16384}
    assert nodes[2].http.post("/place_instance", json=body).status_code == 200
    assert nodes[2].reply("local/large", "x" * 200, max_tokens=2)
    for node, budget in zip(nodes, budgets, strict=True):
        (runner,) = node.runners()
        assert peak_resident_bytes(runner) <= budget

    cluster.close()
    cluster.nodes.clear()
    nodes = [cluster.start("--memory-limit", f"{budget // 2}B") for budget in budgets]
    refusal = nodes[0].http.post("/place_instance", json=body).json()["error"]["message"]
    assert re.search(r"does not fit: [\d.]+ MB more memory", refusal)
    assert not any(node.runners() for node in nodes)
