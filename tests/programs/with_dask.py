import logging

import distributed

import shmarray as sa


def mark(reference, index):
    reference.get()[index] = 1


def mark_by_text(text, index):
    mark(sa.Ref.parse(text), index)


if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=1, **options) as cluster, distributed.Client(cluster) as client:
        marks = sa.zeros(3, int)
        assert not client.submit(sa.is_shared, marks).result()
        client.submit(mark, sa.ref(marks), 0).result()
        client.submit(mark_by_text, str(sa.ref(marks)), 2).result()
        print(marks.tolist())
