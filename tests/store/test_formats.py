"""The parsers of everything that is stored or sent."""

import pytest
from hypothesis import given, strategies as st

import shmarray as sa
from shmarray._os.files import new_memfd
from shmarray._store import descriptor, holds, names, protocol, sizes, trailer

INTEGERS = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4).map(tuple)
ENTRIES = st.builds(descriptor.ArrayEntry, st.text(), INTEGERS, INTEGERS, st.integers(0, 2**62))
DESCRIPTORS = st.builds(
    descriptor.Descriptor,
    type=st.text(),
    size=st.integers(0, 9000),
    nbytes=st.integers(0, 2**62),
    arrays=st.lists(ENTRIES, max_size=30),
    created=st.floats(0, 2e9),
    creator=st.integers(1, 2**22),
    refers=st.lists(st.text("0123456789abcdef", min_size=32, max_size=32), max_size=2).map(tuple),
    version=st.none() | st.text(),
)
ID = "0" * 32


def read(content):
    with new_memfd(b"segment") as file:
        file.write(content)
        return trailer.read(file.fileno(), len(content))


def mutated(data, content):
    content = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    return bytes(content)


@given(DESCRIPTORS)
def test_a_trailer_reads_back_and_its_footer_lies_in_one_page(value):
    content = bytes(value.size) + trailer.build(value)
    footer, found = read(content)
    assert found == value
    assert (footer.name, footer.keep, footer.refers_to_others) == (None, 0, bool(value.refers))
    assert len(content) % 256 == 0


@given(DESCRIPTORS, st.data())
def test_a_damaged_trailer_is_a_format_error_or_stays_inside_its_file(value, data):
    content = bytes(value.size) + mutated(data, trailer.build(value))
    try:
        footer, found = read(content)
    except sa.FormatError:
        return
    assert found.size + footer.descriptor_size + 256 == len(content)


def test_new_fields_are_ignored_and_new_needs_and_formats_are_refused():
    known = b'"type":"t","size":0,"nbytes":0,"arrays":[],"created":1,"creator":1'
    value = descriptor.decode(b'{%s,"later":[1]}' % known)
    with pytest.raises(sa.FormatError, match="teleport.*upgrade"):
        descriptor.decode(b'{%s,"needs":["teleport"]}' % known)
    with pytest.raises(sa.FormatError, match="format 2.*upgrade"):
        read(trailer.build(value)[:-12] + b"\2\0\0\0SHMARRAY")
    assert protocol.decode_request(b'{"op":"status","later":1}') == protocol.Status()


REQUESTS = [protocol.Create(512, "x"), protocol.Publish(ID, "x", None), protocol.Find("x", True), protocol.Open(ID)]


@given(st.sampled_from(REQUESTS), st.data())
def test_a_damaged_message_is_refused_or_is_a_whole_message(original, data):
    packet = mutated(data, protocol.encode(original))
    for decode in (protocol.decode_request, protocol.decode_reply):
        try:
            message = decode(packet)
        except sa.DaemonError:
            continue
        assert decode(protocol.encode(message)) == message
        assert set(getattr(message, "id", ID)) <= set("0123456789abcdef")


@given(st.text(max_size=60))
def test_a_name_is_refused_or_is_one_file_name_that_reads_back(name):
    if 0 < len(name.encode()) <= 200 and not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in name):
        assert b"/" not in names.encode(name)
        assert names.decode(names.encode(name)) == name
    else:
        with pytest.raises(ValueError, match="name"):
            names.encode(name)


@pytest.mark.parametrize("hold", [holds.Ticket("ab", 4, ((1, 2), (3, 0))), holds.PartOf(ID), holds.Linger(1.5)])
def test_holds_read_back(hold):
    assert holds.parse(hold.entry(ID)) == (ID, hold)
    assert holds.parse(f"{ID}.later.{hold.entry(ID)}") == (ID, None)


def test_sizes_are_read_as_people_write_them():
    read = {text: sizes.parse(text) for text in ("8GiB", "8 gi", "8g", "8GB", "1.5MiB", "4096", "12B", "-1", "GiB")}
    assert list(read.values()) == [8 << 30, 8 << 30, 8 << 30, 8 * 10**9, 3 << 19, 4096, 12, None, None]
