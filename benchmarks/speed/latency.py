"""One decision from a loaded model, beside Vowpal Wabbit's."""

import time
from collections.abc import Callable

import mlflow
import numpy as np
import pandas as pd
import torch

from benchmarks.peers import vw_features
from benchmarks.replay import as_column

from .logs import ACTIONS, featured_rows, write_featured
from .race import WIDTH, registered_policy
from .timing import Bench, Table

CALLS, WARM_UP = 3000, 200


def one_decision(bench: Bench) -> Table:
    from vowpalwabbit import Workspace

    torch.set_num_threads(1)
    logs, output = write_featured(bench.folder / "log", 4000, WIDTH), bench.folder / "out"
    bench.command("train", {"logs": logs, "policy": {"hidden": [256, 256]}, "train": {"epochs": 1}}, output)
    policy = registered_policy(output, logs).in_double_precision()
    mlflow.set_tracking_uri(f"sqlite:///{output}/mlflow.db")
    model = mlflow.pyfunc.load_model("models:/speed/1")
    vw = Workspace(arg_list=f"--cb_explore {ACTIONS} --epsilon 0.01 -q xx -t --quiet".split())
    row = featured_rows(1, WIDTH, 0)["x"]
    columns, frame, line = {"x": as_column(row)}, pd.DataFrame({"x": list(row)}), vw_features(row[0])
    calls: dict[str, Callable[[], object]] = {
        "`Policy.decide`, on Arrow arrays": lambda: policy.decide(columns, 1),
        "MLflow's `predict`, on a pandas frame": lambda: model.predict(frame),
        "VW's `predict`, with `-q xx`": lambda: vw.predict(line),
    }
    table = [["Call", "p50", "p99"]]
    for name, call in calls.items():
        seconds = []
        for _ in range(WARM_UP + CALLS):
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        table.append([name, *(f"{one * 1e6:,.0f} µs" for one in np.percentile(seconds[WARM_UP:], [50, 99]))])
    return table
