"""A web server whose workers share one model, which can be swapped under load, and one cache of features.

uvicorn --app-dir examples --workers 4 server:app    # serve
curl localhost:8000/predict/3
curl localhost:8000/health                           # answers even while the model is being loaded
python examples/server.py 2                          # swap in version 2
shmarray rm examples/model                           # afterwards
"""

import sys

import numpy as np
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import shmarray as sa

NAME = "examples/model"
follower = features = None


def load_model(version=1):
    random = np.random.default_rng(version)
    return {"version": version, "embedding": random.random((1000, 256)), "head": random.random(256)}


def features_of(item):
    """It stands for slow work, such as decoding an image."""
    print(f"computing the features of {item}", flush=True)
    return np.random.default_rng(item).random(1000, np.float32)


def score(model, row):
    return float(row @ model["embedding"] @ model["head"])


async def predict(request):
    global follower, features
    if follower is None:
        # One request of one worker loads it, in a thread. The others wait here, and no worker's loop is blocked.
        await sa.aio.get_or_create(NAME, load_model, keep=True, mode="r")
        features = await sa.aio.get_or_create("examples/features", lambda: sa.Dict(max_bytes=256 << 20))
        follower = follower or sa.follow(NAME)
    # One request of one worker computes an item's features. The others wait for that item alone.
    item = request.path_params["item"]
    row = await features.aget_or_create(item, lambda: features_of(item))
    # Each request gets the newest model, whole, and holds it until it is done.
    model = follower.get()
    return JSONResponse({"version": model["version"], "score": score(model, row)})


async def health(request):
    return JSONResponse({"has_model": follower is not None})


app = Starlette(routes=[Route("/predict/{item:int}", predict), Route("/health", health)])

if __name__ == "__main__":
    sa.share(load_model(int(sys.argv[1])), name=NAME, keep=True, replace=True)
