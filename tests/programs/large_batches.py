import subprocess
import sys
import warnings

import numpy as np

import shmarray as sa

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    images = [np.full((3, 224, 224), index, "f4") for index in range(12)]
    order = [index for index in range(12) for _ in range(64)]
    count = 0
    for batch in getattr(sa, sys.argv[1]).DataLoader(images, 64, sampler=order, num_workers=2):
        assert (np.asarray(batch).reshape(-1)[::1024] == count).all()
        count, size = count + 1, batch.nbytes
    del batch
    print(count, "batches of", size, "bytes,", sa.stats().nbytes, "left")
    subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], stdout=subprocess.DEVNULL, check=True)
