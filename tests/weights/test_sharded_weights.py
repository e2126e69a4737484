"""Loading a model by its index."""

import os
import re
import resource

import pytest
from weight_files import assert_loaded, random_tensor, save, save_index, save_sharded

import vmmem
from vmmem import load_safetensors
from vmmem.weights import loading

A, B, C = (random_tensor("F32", [count], 4 * count) for count in (1, 2, 3))


def test_a_model_in_hugging_face_s_cache(tmp_path):
    """Every file there is a link to a blob that is named by its hash."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    (snapshot / "more").mkdir(parents=True)
    save(blobs / "1", {"a": A, "b": B})
    save(blobs / "2", {"c": C}, misalignment=1)
    save_index(blobs, {"c": "more/second", "a": "first", "b": "./first"}).rename(blobs / "3")
    (snapshot / "first").symlink_to("../../blobs/1")
    (snapshot / "more/second").symlink_to("../../../blobs/2")
    (snapshot / "index.json").symlink_to("../../blobs/3")
    assert_loaded(load_safetensors(snapshot / "index.json"), {"a": A, "b": B, "c": C})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_in_the_working_folder_as_an_editor_saved_it(tmp_path, monkeypatch, encoding):
    index = save_sharded(tmp_path, {"a": A, "b": B})
    (tmp_path / "INDEX.JSON").write_text(index.read_text() + "\r\n", encoding)
    monkeypatch.chdir(tmp_path)
    assert_loaded(load_safetensors("INDEX.JSON"), {"a": A, "b": B})


def test_more_shards_than_descriptors(tmp_path):
    tensors = {f"t{number}": A for number in range(30)}
    index, limits = save_sharded(tmp_path, tensors), resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.open(index, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 10, limits[1]))
    try:
        loaded = load_safetensors(index)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_loaded(loaded, tensors)


def test_the_index_decides_between_shards_but_need_not_list_everything(tmp_path):
    save(tmp_path / "1", {"a": A, "b": A, "unlisted": C})
    save(tmp_path / "2", {"a": B, "b": B})
    loaded = load_safetensors(save_index(tmp_path, {"a": "1", "b": "2"}))
    assert_loaded(loaded, {"a": A, "unlisted": C, "b": B})


def assert_refused(index, message, culprit=None):
    allocator = vmmem.NaiveAllocator("cpu")
    pattern = re.escape(f"cannot load '{culprit or index}': ") + ".*" + re.escape(message)
    with pytest.raises(vmmem.InvalidValueError, match=pattern):
        load_safetensors(index, allocator=allocator)
    assert allocator.stats().allocs == 0


def test_a_shard_s_name_cannot_lead_outside_the_folder(tmp_path):
    outside, folder = save(tmp_path / "outside", {"a": A}), tmp_path / "model"
    (folder / "inner").mkdir(parents=True)
    leaving = ["../outside", "inner/../../outside", str(outside), ".."]
    for name in *leaving, "", "a\0", "\ud800", "x" * 5000, None, 3, ["outside"]:
        assert_refused(save_index(folder, {"a": name}), "is not the name of a file inside")


def test_an_index_that_does_not_match_its_shards(tmp_path):
    save(tmp_path / "1", {"a": A, "c": C}, misalignment=1)
    second = save(tmp_path / "2", {"b": B, "c": C})
    assert_refused(save_index(tmp_path, {"a": "1", "b": "1"}), "tensor 'b': it is not in '1'")
    index = save_index(tmp_path, {"a": "1", "b": "2"})
    assert_refused(index, "tensor 'c': it is in both '1' and '2'")
    second.write_bytes(second.read_bytes()[:-1])
    assert_refused(index, "tensor 'c': it ends at byte", culprit=second)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=re.escape(str(second))):
        load_safetensors(index)


def test_a_damaged_index(tmp_path):
    index = tmp_path / "index.json"
    for content, message in [
        (b"", "not JSON"),
        (b'{"weight_map": {"a": "\xff"}}', "not JSON"),
        (b"[]", "no object named 'weight_map'"),
        (b'{"model_type": "gpt2"}', "no object named 'weight_map'"),
        (b'{"weight_map": {"a": "1", "a": "2"}}', "the key 'a' appears twice"),
    ]:
        index.write_bytes(content)
        assert_refused(index, message)
    index.write_bytes(b"[" * 10**6)
    assert_refused(index, "nested too deeply")
    os.truncate(index, 10**8 + 1)
    assert_refused(index, "over the limit")


def test_a_shard_that_is_replaced_after_its_header_was_read(tmp_path, monkeypatch):
    path, find_shards = save(tmp_path / "model", {"a": A}), loading.find_shards

    def find_and_replace(name):
        shards = find_shards(name)
        save(tmp_path / "new", {"b": A}).replace(path)
        return shards

    monkeypatch.setattr(loading, "find_shards", find_and_replace)
    assert_refused(path, "it changed while it was being loaded")
