"""A save that fails loses nothing, and a bad file is refused with its cause."""

import errno
import json
import os
import pickle
import time

import numpy as np
import pytest
import torch

import fastgrad as fg
from fastgrad.checkpoint import container, files
from tests.checkpoint.samples import assert_same
from tests.support import start_python

STATE = {"w": np.arange(4.0), "flags": np.array([True, False]), "epoch": 3}


def nested(depth):
    return {"in": nested(depth - 1)} if depth else None


def edit_header(path, edit):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    edit(header := json.loads(data[8 : 8 + length]))
    write_header(path, json.dumps(header).encode(), data[8 + length :])


def write_header(path, text, data=b""):
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_refused(path, cause):
    with pytest.raises(ValueError, match=f"Cannot load .*run.safetensors: .*{cause}"):
        fg.load(path)


@pytest.mark.own_process
def test_a_process_killed_while_saving_leaves_the_earlier_checkpoint(path):
    fg.save(path, STATE)
    # The process stalls with half of its arrays written.
    code = f"""
        import time, numpy as np, fastgrad as fg
        from fastgrad.checkpoint import container

        def stalling(*args, pieces=container.pieces):
            yield from pieces(*args)[:-1]
            time.sleep(300)

        container.pieces = stalling
        fg.save({str(path)!r}, [np.ones(2**17), np.ones(2**17)])
    """
    with start_python(code) as process:
        deadline = time.monotonic() + 120
        while sum(file.stat().st_size for file in path.parent.iterdir()) < 2**20:
            if process.poll() is not None or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        process.kill()
    (draft,) = path.parent.glob(".*.tmp")
    assert 2**19 < draft.stat().st_size < 2**21
    assert_same(fg.load(path), STATE)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_checkpoint_and_no_litter(path, monkeypatch, error):
    def fail(_):
        raise error

    fg.save(path, STATE)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        fg.save(path, {"epoch": 4})
    assert_same(fg.load(path), STATE)
    assert list(path.parent.iterdir()) == [path]


def test_state_that_cannot_be_saved(path, monkeypatch):
    fg.save(path, nested(64))
    monkeypatch.setattr(container, "MAX_HEADER_BYTES", 5000)
    loop = []
    loop.append(loop)
    for state, error, phrase in [
        ({"a": [0, fg.nn.ReLU()]}, TypeError, r"state\['a'\]\[1\], a ReLU, .*state_dict"),
        ({"a": np.ones(1, complex)}, TypeError, "no dtype complex128"),
        ({"a": np.array([None])}, TypeError, "no dtype object"),
        ({"a": torch.ones(1, dtype=torch.float8_e5m2)}, TypeError, "cannot be saved"),
        ({"a": torch.ones(1, device="meta")}, TypeError, r"state\['a'\].* cannot be saved"),
        ({(1, 2): 0}, TypeError, "keys must be str or int"),
        (nested(65), ValueError, "over 64 deep"),
        (loop, ValueError, "contains itself"),
        (list(range(5000)), ValueError, "limit is 5,000"),
    ]:
        with pytest.raises(error, match=phrase):
            fg.save(path, state)
    assert fg.load(path) == nested(64)


def test_links_and_permissions_survive_and_only_a_file_is_replaced(path):
    fg.save(path, 1)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    fg.save(link, 2)
    assert (link.is_symlink(), fg.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o600)
    with pytest.raises(ValueError, match="not a regular file"):
        fg.save(path.parent, 3)
    with pytest.raises(FileNotFoundError, match="create it first"):
        fg.save(path.parent / "absent" / "file", 3)


def test_a_read_only_checkpoint_is_not_replaced(path):
    fg.save(path, 1)
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        fg.save(path, 2)
    assert (fg.load(path), list(path.parent.iterdir())) == (1, [path])


def test_the_path_comes_first_and_may_be_bytes(path):
    fg.save(bytes(path), 1)
    assert fg.load(bytes(path)) == 1
    with pytest.raises(TypeError, match="first argument must be the file's path, not a dict"):
        fg.save(STATE, path)


def test_truncation_at_every_length(path):
    fg.save(path, STATE)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated")
    path.write_bytes(whole + b"\0")
    assert_refused(path, "damaged at its end")


def test_a_flipped_bit_anywhere(path):
    fg.save(path, STATE)
    whole = path.read_bytes()
    for position in range(len(whole)):
        for bit in (1, 8 << position % 5):
            path.write_bytes(
                whole[:position] + bytes([whole[position] ^ bit]) + whole[position + 1 :]
            )
            assert_refused(path, "")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("w", {"shape": [2, 2]}, "checksum does not match"),
        ("w", {"dtype": "I64"}, "checksum does not match"),
        ("w", {"shape": [10**15]}, "'w' does not fill its bytes"),
        ("w", {"shape": [-4, -1]}, "no proper dtype, shape and offsets"),
        ("w", {"dtype": "C64"}, "dtype C64, which fastgrad lacks"),
        ("flags", {"data_offsets": [0, 2]}, "overlaps or leaves a gap"),
        ("flags", {"shape": [10**15], "data_offsets": [32, 32 + 10**15]}, "truncated"),
        ("new", {"dtype": "U8", "shape": [0, 10**30], "data_offsets": [0, 0]}, "impossible shape"),
        ("__metadata__", {"fastgrad.contents": "4"}, "checksum does not match"),
        ("__metadata__", {"fastgrad.version": "2"}, "version 2, which is newer .* Upgrade"),
        ("__metadata__", {"fastgrad.version": "one"}, "lacks a format version"),
        ("__metadata__", {"fastgrad.version": 1}, "not a table of strings"),
    ],
)
def test_an_altered_header(path, name, change, cause):
    fg.save(path, STATE)
    edit_header(path, lambda header: header.setdefault(name, {}).update(change))
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("[" * 65 + "]" * 65, "nested more than 64 deep"),
        ("[" * 200_000, "nested too deeply"),
        ("[1,", "not valid JSON"),
        ('{"set":[]}', "no known kind"),
        ('{"dict":[[[],1]]}', "no known kind"),
        ("null", "leave out the array 'a'"),
        ('[{"kind":"array","values":"a"},{"kind":"array","values":"a"}]', "malformed array"),
        ('{"kind":"strided","values":"a","requires_grad":true}', "malformed strided"),
        ('{"kind":"sparse_coo","values":"a","indices":"i","shape":[3]}', "out of bounds"),
    ],
    ids=lambda text: text[:20],
)
def test_contents_that_make_no_sense_under_a_right_checksum(path, contents, cause):
    arrays = {"a": np.array([1]), "i": np.array([[3]])}
    metadata = {
        "fastgrad.version": "1",
        "fastgrad.contents": contents,
        "fastgrad.crc32": files._checksum(contents, arrays),
    }
    path.write_bytes(b"".join(container.pieces(arrays, metadata)))
    assert_refused(path, cause)


def test_the_limits_on_a_header(path):
    path.write_bytes((10**8 + 1).to_bytes(8, "little") + b"{}")
    assert_refused(path, "limit is 100,000,000")
    write_header(path, b'{"a":' + b"[" * 200_000)
    assert_refused(path, "nested too deeply")
    write_header(path, b'{"a":1,"a":2}')
    assert_refused(path, "a key is repeated")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: torch.save({"a": torch.ones(1)}, file), "zip archive"),
        (lambda file: np.save(file, np.ones(1)), "a .npy file"),
        (lambda file: pickle.dump(STATE, file), "a pickle"),
        (lambda file: file.write(b"epoch,loss\n1,0.5\n"), "not a safetensors file"),
    ],
)
def test_a_foreign_file(path, write, cause):
    with path.open("wb") as file:
        write(file)
    assert_refused(path, cause)
