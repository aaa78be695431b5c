"""Archives and headers that `np.savez` does not write, but `np.load` reads."""

import io
import zipfile

import numpy as np
import pytest

import shmarray as sa

ZEROS = np.zeros(1_000_000)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def archive(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as zipped:
        for name, data in members.items():
            zipped.writestr(name, data)
    return bytearray(file.getvalue())


def load(data):
    return sa.load(io.BytesIO(data))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_member_loads_as_in_numpy(method):
    data = archive({"meta.json": b"{}", "a.npy": npy(ZEROS), "empty": b"", "bare": npy(np.arange(3))}, method)
    found, expected = load(data), np.load(io.BytesIO(data))
    assert list(found) == expected.files and all(np.array_equal(found[key], expected[key]) for key in found)
    assert found["meta.json"] == b"{}" and sa.is_shared(found)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damage_in_any_compression_is_named(method):
    data = archive({"a.npy": npy(np.arange(1000))}, method)
    data[60:70] = bytes(10)
    with pytest.raises(sa.FormatError, match="damaged"):
        load(data)


def test_what_macos_adds_is_left_out():
    members = {"a.npy": npy(np.arange(3)), "__MACOSX/._a.npy": b"\0\5\x16\7", ".DS_Store": b"\0", "folder/": b""}
    assert list(load(archive(members))) == ["a"]


@pytest.mark.parametrize(("offset", "byte", "cause"), [(8, 1, "encrypted"), (10, 9, "deflate64")])
def test_what_cannot_be_unpacked_is_named(offset, byte, cause):
    data = archive({"a.npy": npy(np.arange(3))})
    data[data.index(b"PK\1\2") + offset] = byte
    with pytest.raises(sa.FormatError, match=f"'a.npy'.*{cause}"):
        load(data)


def test_other_archives_are_refused():
    with pytest.raises(sa.FormatError, match="no .npy file in it; it begins with 'cat.jpg'"):
        load(archive({"cat.jpg": b"..."}))
    with pytest.raises(sa.FormatError, match="'video', have more than 64 MiB"):
        load(archive({"a.npy": npy(np.arange(3)), "video": bytes(65 << 20)}))


def test_field_titles_that_are_no_strings_are_named():
    data = npy(np.zeros(2, [((1, "x"), "f4")]))
    for file in (data, archive({"a.npy": data})):
        with pytest.raises(sa.FormatError, match="field titles must be strings"):
            load(file)
