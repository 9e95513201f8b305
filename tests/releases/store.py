"""Keep what this release stores, for every later one to open. Never replace an archive that was released.

python -m tests.releases.store NAME
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd

import crm_spark
from crm_spark.cluster.session import start_session
from crm_spark.folder import Folder
from crm_spark.learning.checkpoints import Checkpoints
from crm_spark.learning.recipe import Member, Recipe, Schedule
from crm_spark.learning.sweep import train_sweep
from tests import worlds
from tests.learning.logs import SPEC, encoded, shard

CONTEXTS = pd.DataFrame({"taste": [[1.0, 0.5], [-1.0, 0.0], [0.2, 2.0]], "country": ["DE", "UK", "FR"]})
# Spelled out, because a checkpoint belongs to one recipe and the defaults may change.
RECIPE = Recipe(
    Schedule(epochs=6, batch_size=256, learning_rate=0.008 * 0.5**0.5, bfloat16=False),
    policies=(Member("banditnet", 0.7),),
    reward_models=tuple(Member("reward_model", weight_decay=0.1, embedding_rate=rate) for rate in (1.0, 0.2, 0.03)),
    warm_starts=(Member("warm_start", weight_decay=0.1, embedding_rate=0.2),),
)


def sweep(scratch, checkpoints, on_progress=lambda share: None):
    shards = shard(scratch / "train", encoded(1000)), shard(scratch / "held_out", encoded(300, seed=1))
    kept = Checkpoints(Folder(str(checkpoints)), "sweep", overhead=float("inf"))
    return train_sweep(SPEC, RECIPE, *shards, on_progress=on_progress, checkpoints=kept)


def interrupt(share):
    if share > 0.8:
        raise InterruptedError


def logs_of_each_kind():
    """For each model: its log, and its keys under `logs`. The last has no id, so its folds are by position."""
    rng, shop = np.random.default_rng(0), worlds.shop(1500)
    shop = {name: shop[name] for name in ("id", "taste", "country", "item", "p", "click")}
    labels = rng.integers(0, 2, (1500, 2))
    tagged = {"item": labels, "p": np.full(1500, 0.25), "click": (labels == (shop["taste"] > 0)).mean(1)}
    shown = [[{"id": item, "price": float(rng.integers(5))} for item in worlds.ITEMS] for _ in range(1500)]
    items = {"path": "items.parquet", "id": "sku", "features": ["brand"]}
    return {
        "multilabel": (shop | tagged, {"id": "id", "action": {"kind": "multilabel"}}),
        "candidates": (
            shop | {"shown": shown},
            {"id": "id", "action": {"kind": "candidates", "candidates": "shown", "items": items}},
        ),
        "fixed": (shop | {"open": [list(worlds.ITEMS)] * 1500}, {"action": {"eligible": "open"}}),
    }


def store_each_kind(kept, spark, settings):
    for kind, (log, logs) in logs_of_each_kind().items():
        own = {"name": kind, "logs": {"path": "log.parquet", "unit": None} | logs, "evaluate": {"partitions": None}}
        config, folder = crm_spark.load_config(settings, own), kept / "kinds" / kind
        for place in (Path(), folder):
            worlds.write(place / "log.parquet", log)
            worlds.write(place / "items.parquet", {"sku": worlds.ITEMS, "brand": ["a", "a", "b"]})
        result = crm_spark.run(config, spark)
        mlflow.artifacts.download_artifacts(run_id=result.run_id, artifact_path="model", dst_path=str(folder))
        served = mlflow.pyfunc.load_model(str(folder / "model")).predict(pd.read_parquet("log.parquet")[:20])
        (folder / "probabilities.json").write_text(
            served["probabilities"].to_json(orient="values", double_precision=15)
        )
        (folder / "config.json").write_text(config.model_dump_json(exclude_unset=True))
        shutil.copy(result.decision, folder / "decision.json")


def store_readout(kept, spark, settings):
    def uniform(frame):
        return pd.DataFrame({"action": worlds.ITEMS[frame["id"] % 3], "propensity": 1 / 3}, index=frame.index)

    frame = pd.DataFrame({name: list(values) for name, values in worlds.shop(1500, seed=3).items()})
    frame = frame[["id", "user", "taste", "country"]]
    log = frame.join(crm_spark.OnlineTest.start(settings, uniform).decide(frame))
    log["click"] = worlds.click_rates(frame)[frame["id"], np.searchsorted(worlds.ITEMS, log["action"].to_numpy(str))]
    log.rename(columns={"action": "item", "propensity": "p"}).to_parquet("test.parquet")
    crm_spark.readout(settings | {"online": {"logs": {"path": "test.parquet"}}}, spark)
    crm_spark.promote(settings)
    (kept / "results").mkdir()
    for path in Path("out").glob("*.json"):
        shutil.copy(path, kept / "results")


def store(kept):
    for day in (1, 2):
        worlds.write(Path(f"log/day={day}/part.parquet"), worlds.shop(6000, seed=day))
    logs = {"path": "log", "unit": "user", "features": ["taste", "country"], "action": "item", "propensity": "p"}
    settings = {
        "name": "shop",
        "output": "out",
        "logs": logs | {"reward": "click"},
        "policy": {"hidden": [8]},
        "train": {"objectives": ["banditnet"], "epochs": 20, "learning_rate": 0.02, "workers": 1},
        "evaluate": {"policies": {"mine": {"column": "p_new"}}, "segments": ["country"], "partitions": "day"},
    }
    spark = start_session("release", {})
    result = crm_spark.run(settings, spark)
    # Partition statistics are stored only for logs without units.
    evaluated = crm_spark.evaluate(crm_spark.load_config(settings, {"logs": {"unit": None}}), spark)

    mlflow.set_tracking_uri("sqlite:///out/mlflow.db")
    mlflow.artifacts.download_artifacts(run_id=result.run_id, artifact_path="model", dst_path=str(kept))
    for folder in ("statistics", "decisions"):
        shutil.copytree(Path("out") / folder, kept / folder)
    store_readout(kept, spark, settings)
    store_each_kind(kept, spark, settings)
    spark.stop()
    served = mlflow.pyfunc.load_model(str(kept / "model")).predict(CONTEXTS)
    answers = {"probabilities": [list(row) for row in served["probabilities"]], "evaluated_rows": evaluated.rows}
    (kept / "answers.json").write_text(json.dumps(answers))
    with suppress(InterruptedError):
        sweep(Path(), kept / "checkpoints", interrupt)
    (kept / "finished_sweep.safetensors").write_bytes(sweep(Path(), Path("finished").resolve()).to_bytes())
    for cache in list(kept.rglob("__pycache__")):
        shutil.rmtree(cache)


if __name__ == "__main__":
    archive = Path(__file__).resolve().parent / sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store(Path(scratch) / "kept")
        shutil.make_archive(str(archive), "zip", "kept")
