"""A video pipeline: one process decodes, two find an object in each frame, and a slow viewer shows the latest.

python examples/video.py

Each frame is written once, by the decoder, and never copied.
"""

import multiprocessing
import time

import numpy as np

import shmarray as sa

FRAMES, SHAPE, SIDE = 208, (720, 1280, 3), 40


def decode(frames):
    """A stand-in for a decoder that writes into a buffer, as OpenCV's `capture.read(image)` does."""
    for number in range(FRAMES):
        image = frames.loan(SHAPE, np.uint8)
        image[:] = 0
        image[300 : 300 + SIDE, 5 * number : 5 * number + SIDE] = 255
        frames.put({"number": number, "image": image})


def detect(frames, screen, results):
    for frame in frames:
        left = int(frame["image"][:, :, 0].any(axis=0).argmax())
        results.put((frame["number"], left))
        screen.publish({**frame, "left": left})


def view(latest):
    shown = 0
    for frame in latest:
        time.sleep(0.02)  # drawing is slow, and the frame is still intact afterwards
        assert frame["image"][300, frame["left"] : frame["left"] + SIDE].all()
        shown += 1
    print(f"the viewer showed {shown} frames and skipped {latest.dropped}")


def work(screen):
    frames, results = sa.Queue(4), sa.Queue()
    stages = [multiprocessing.Process(target=decode, args=(frames,))]
    stages += [multiprocessing.Process(target=detect, args=(frames, screen, results)) for _ in range(2)]
    for stage in stages:
        stage.start()
    for stage in stages:
        stage.join()
        frames.shutdown()  # once the decoder has ended, even if it was killed; the others then read the rest
    results.shutdown()
    print(f"found the object in {sum(left == 5 * number for number, left in results)} of {FRAMES} frames", flush=True)
    screen.shutdown()


if __name__ == "__main__":
    screen = sa.Topic(maxsize=1)
    latest = screen.subscribe()
    pipeline = multiprocessing.Process(target=work, args=(screen,))
    pipeline.start()
    view(latest)
    pipeline.join()
