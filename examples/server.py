"""A web server whose workers share one model, which can be swapped under load.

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
follower = None


def load_model(version=1):
    random = np.random.default_rng(version)
    return {"version": version, "embedding": random.random((1000, 256)), "head": random.random(256)}


def score(model, item):
    return float(model["embedding"][item % 1000] @ model["head"])


async def predict(request):
    global follower
    if follower is None:
        # One request of one worker loads it, in a thread. The others wait here, and no worker's loop is blocked.
        await sa.aio.get_or_create(NAME, load_model, keep=True, mode="r")
        follower = follower or sa.follow(NAME)
    # Each request gets the newest model, whole, and holds it until it is done.
    model = follower.get()
    return JSONResponse({"version": model["version"], "score": score(model, request.path_params["item"])})


async def health(request):
    return JSONResponse({"has_model": follower is not None})


app = Starlette(routes=[Route("/predict/{item:int}", predict), Route("/health", health)])

if __name__ == "__main__":
    sa.share(load_model(int(sys.argv[1])), name=NAME, keep=True, replace=True)
