"""Shared memory is input. Whatever is in it, a call works or raises our error, and never crashes."""

import pytest

from tests.support import python

FUZZ = """
    import contextlib, mmap, random
    from shmarray._client import store
    rng, errors = random.Random(0), set()

    def odd_word():
        small = rng.choice([0, 1, 2, 63, 64, 4095, 16383, 16384, 16385, rng.randrange(1 << 20)])
        return rng.choice([small, -small, (1 << 63) - small, rng.getrandbits(64)]) % (1 << 64)

    def damage(fd, start, stop):
        for _ in range(rng.randint(1, 4)):
            os.pwrite(fd, odd_word().to_bytes(8, "little"), rng.randrange(start, stop, 8))

    def attempt(call, *arguments, **options):
        try:
            return call(*arguments, **options)
        except sa.Error as error:
            errors.add(type(error).__name__)

    def path(entry):
        return os.path.join(store.current().path, entry)
"""


def fuzz(code):
    return python(FUZZ.replace("\n    ", "\n        ") + code).split()


@pytest.mark.parametrize("stop", [8, 2112, 6208], ids=["layout", "columns", "places"])
def test_the_board(stop):
    errors = fuzz(f"""
        def take(target):
            with sa.lock(target, timeout=0):
                pass

        array = sa.zeros(1, name="x")
        follower = sa.follow("x")
        for turn in range(300):
            attempt(take, array)
            with contextlib.suppress(FileNotFoundError), open(path("board"), "r+b") as board:
                damage(board.fileno(), 0, {stop})
            for target in (array, "x", *map(str, range(20))):
                attempt(take, target)
            assert follower.get() is not None and sa.stats().segments == 1
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path("board"))
        take("another")
        print(*errors)
    """)
    assert set(errors) <= {"FormatError", "BusyError"}


def test_a_footer():
    errors = fuzz("""
        for turn in range(500):
            array = sa.full(9, turn, name="x", keep=rng.choice([True, False]))
            with open(path(f"segments/{sa.info(array).id}"), "r+b") as file:
                size = file.seek(0, 2)
                damage(file.fileno(), size - rng.choice([256, 56]), size)
            del array
            assert (found := attempt(sa.attach, "x")) is None or found[8] == turn
            del found
            attempt(sa.full, 1, 0, name="x")
            sa.unlink("x", missing_ok=True)
        print(*errors)
    """)
    assert "FormatError" in errors and set(errors) <= {"FormatError", "NotFoundError", "ExistsError"}


def test_the_text_of_a_name():
    errors = fuzz("""
        array = sa.zeros(1)
        for text in [".", "..", "../board", "../" + "a" * 29, "f" * 31, "f" * 32, "f" * 33, "é" * 16, "a" * 300]:
            os.symlink(text, path("names/=x"))
            attempt(sa.attach, "x")
            os.symlink(text, path("names/=y"))
            assert sa.full(1, 7, name="y")[0] == 7 and not sa.exists("y")
        print(*errors)
    """)
    assert errors == ["NotFoundError"]


def test_the_header_of_a_vector(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "64MiB")
    errors = fuzz("""
        for turn in range(100):
            (vector := sa.Vector("float32x8")).append([1.0] * 8)
            header = vector._store.header
            header[rng.randrange(2)] = odd_word()
            attempt(vector.append, [2.0] * 8)
            attempt(vector.append, np.ones(8, "f4"))
        print(*errors)
    """)
    assert "FormatError" in errors and set(errors) <= {"FormatError", "StoreFullError"}
