"""Fit and predict 50,000,000 x 20 rows (8 GB) on two workers of 600 MB: python -m benchmarks.cluster"""

import resource

import dask.array as da
from distributed import Client, LocalCluster

from bayesda import BayesianLDA, BayesianQDA, BayesianRDA
from benchmarks.datasets import measure_seconds

ROW_COUNT, CHUNK_ROW_COUNT = 50_000_000, 250_000

if __name__ == "__main__":
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "memory_limit": "600MB",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        rng = da.random.default_rng(0)
        y = rng.integers(3, size=ROW_COUNT, chunks=CHUNK_ROW_COUNT)
        X = rng.standard_normal((ROW_COUNT, 20), chunks=(CHUNK_ROW_COUNT, 20)) + y[:, None] / 2
        print(f"generating the rows only: {measure_seconds(X.sum().compute, 1):.0f} s")
        for model in (BayesianLDA(), BayesianQDA(), BayesianRDA()):
            print(f"{type(model).__name__}: fit {measure_seconds(lambda model=model: model.fit(X, y), 1):.0f} s")
        accuracy = (model.predict(X) == y).mean()
        print(f"BayesianRDA: predict {measure_seconds(lambda: print('accuracy', accuracy.compute()), 1):.0f} s")
        peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        print(f"largest worker: {max(peaks.values()):.0f} MB")
