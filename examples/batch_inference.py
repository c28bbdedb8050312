"""Score many batches on a Dask cluster. The model is pickled, and its workers need no torch.

    python batch_inference.py MODEL WIDTH     a TorchScript archive or a .lamp file, and the
                                              number of features in a row of its input

It needs `pip install distributed`. The workers share one compile cache, so once one of them has
compiled the model, the others and all later runs only load its code.
"""

import sys

import numpy as np
from distributed import Client, LocalCluster

import lampwork as lw

BATCHES, ROWS = 16, 256


def score(batch, model):
    return model(batch)


def score_all(model, batches):
    # One thread each: a model with state must not be called by two at once.
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        client.run(lw.set_num_threads, 1)
        # Each worker then unpickles the model once, and not for every batch.
        (shared,) = client.scatter([model], broadcast=True, hash=False)
        return client.gather(client.map(score, batches, model=shared))


def main(path, width):
    model = lw.load(path)
    batches = np.random.default_rng(0).standard_normal((BATCHES, ROWS, int(width)), np.float32)
    scores = score_all(model, list(batches))
    worst = max(abs(got - model(batch)).max() for got, batch in zip(scores, batches, strict=True))
    print(f"{sum(map(len, scores))} rows scored, at most {worst:g} from this process's answers")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
