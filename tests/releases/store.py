"""Keep what this release stores, for every later one to open. Never replace an archive that was released.

python -m tests.releases.store
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import mlflow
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
    spark.stop()

    mlflow.set_tracking_uri("sqlite:///out/mlflow.db")
    mlflow.artifacts.download_artifacts(run_id=result.run_id, artifact_path="model", dst_path=str(kept))
    for folder in ("statistics", "decisions"):
        shutil.copytree(Path("out") / folder, kept / folder)
    served = mlflow.pyfunc.load_model(str(kept / "model")).predict(CONTEXTS)
    answers = {"probabilities": [list(row) for row in served["probabilities"]], "evaluated_rows": evaluated.rows}
    (kept / "answers.json").write_text(json.dumps(answers))
    with suppress(InterruptedError):
        sweep(Path(), kept / "checkpoints", interrupt)
    (kept / "finished_sweep.safetensors").write_bytes(sweep(Path(), Path("finished").resolve()).to_bytes())
    for cache in list(kept.rglob("__pycache__")):
        shutil.rmtree(cache)


if __name__ == "__main__":
    archive = Path(__file__).resolve().parent / crm_spark.__version__
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store(Path(scratch) / "kept")
        shutil.make_archive(str(archive), "zip", "kept")
