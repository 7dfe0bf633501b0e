"""Model files, and the shards made from them."""

import json
import random
import tracemalloc
from pathlib import Path

import msgspec
import pytest

from covey.errors import CoveyError
from covey.models import shard_writer
from covey.models.card import ModelCard
from covey.models.files import LocalFiles
from covey.models.ids import parse_model_id
from covey.models.shard import Shard
from covey.models.slicing import WEIGHTS_FILE
from covey.models.source import select_files
from covey.models.store import Store
from tests.support.stages import Model
from tests.support.tiny_models import widen_feed_forward, write_gguf

FIRST_HALF = Shard(0, 3, 6)


def count_reads(model):
    names, read_rows = set(), model.checkpoint.read_rows
    model.checkpoint.read_rows = lambda name, *rows: names.add(name) or read_rows(name, *rows)
    return names


def test_a_shard_reads_only_its_own_tensors_and_reuses_those_on_disk(tiny):
    model = tiny("llama")
    names = count_reads(model)
    model.shard_folder(FIRST_HALF)
    assert {".".join(name.split(".")[:2]) for name in names} == {"token_embd.weight", "blk.0", "blk.1", "blk.2"}
    names.clear()
    model.shard_folder(Shard(1, 4, 6))
    assert {name[:5] for name in names} == {"blk.3"}


def test_a_damaged_tensor_on_disk_is_not_passed_on(tiny):
    model = tiny("llama")
    path = model.shard_folder(Shard(0, 4, 6)) / WEIGHTS_FILE
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    names = count_reads(model)
    model.shard_folder(FIRST_HALF)
    assert len(names) == 1


def test_an_interrupted_or_shortened_shard_is_never_trusted(tiny):
    model = tiny("llama")

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.shard_folder(FIRST_HALF, interrupt)
    assert not list(model.store.root.glob("**/*.gguf"))
    path = model.shard_folder(FIRST_HALF) / WEIGHTS_FILE
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    assert not model.store.cards()
    assert (model.shard_folder(FIRST_HALF) / WEIGHTS_FILE).read_bytes() == whole


def test_a_shard_from_a_newer_covey_is_left_alone(tiny):
    model = tiny("llama")
    index = model.shard_folder(FIRST_HALF) / "index.json"
    index.write_text(json.dumps({"format": 99}))
    with pytest.raises(CoveyError, match="newer covey"):
        model.shard_folder(FIRST_HALF)
    assert index.with_name(WEIGHTS_FILE).exists()


def test_building_a_shard_holds_only_a_few_chunks(tiny, monkeypatch):
    monkeypatch.setattr(shard_writer, "CHUNK_BYTES", 1 << 18)
    model = tiny("llama", **widen_feed_forward(16384))
    tracemalloc.start()
    model.shard_folder(Shard(0, 6, 6))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.card.largest_tensor_bytes


def test_any_damage_to_a_header_gives_a_message_or_a_card(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "gemma4")
    data, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[chance.randrange(chance.choice([1500, 16000]))] = chance.choice([0, 1, 6, 8, 9, 255])
        path.write_bytes(damaged)
        try:
            Model(path, tmp_path)
        except CoveyError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("tag", "names", "expected"),
    [
        ("", ["m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"], ["m-Q4_K_M.gguf"]),
        (":q8_0", ["m.Q8_0.gguf", "m-Q4_K_M.gguf"], ["m.Q8_0.gguf"]),
        (":F16", ["m-BF16.gguf", "m-f16.gguf"], ["m-f16.gguf"]),
        (":Q4_K", ["m-Q4_K_M.gguf", "m-Q4_K.gguf"], ["m-Q4_K.gguf"]),
        ("", ["only.gguf", "mmproj-f16.gguf"], ["only.gguf"]),
        (
            "",
            ["a/m-00002-of-00002.gguf", "a/m-00001-of-00002.gguf"],
            ["a/m-00001-of-00002.gguf", "a/m-00002-of-00002.gguf"],
        ),
        ("", ["m-00001-of-00003.gguf", "m-00003-of-00003.gguf"], "3 parts, but 2"),
        ("", ["m-Q8_0.gguf", "m-Q2_K.gguf"], "pick one of: m-Q2_K, m-Q8_0"),
        (":Q1_Z", ["model.safetensors"], "Choose from"),
        ("", ["pytorch_model.bin"], "neither GGUF"),
    ],
)
def test_the_tag_picks_the_files(tag, names, expected):
    model, files = parse_model_id(f"acme/m{tag}"), LocalFiles(dict.fromkeys(names))
    if isinstance(expected, str):
        with pytest.raises(CoveyError, match=expected):
            select_files(model, files)
    else:
        assert list(select_files(model, files).parts) == expected


def test_a_shard_of_format_1_is_still_found(tmp_path):
    text = (Path(__file__).parent / "stored" / "index-1.json").read_text()
    card = msgspec.convert(json.loads(text)["card"], ModelCard)
    folder = tmp_path / "local-tiny-1fb710c9ffea36c6" / "tensor-0-of-1-1"
    folder.mkdir(parents=True)
    (folder / "index.json").write_text(text)
    for name, size in json.loads(text)["files"].items():
        (folder / name).write_bytes(bytes(size))
    assert Store(tmp_path).cards() == [card]
    assert Store(tmp_path).ensure(card, Shard(0, 6, 6, (1, 1), 0), open_checkpoint=None, progress=None) == folder
