"""Each form of request that MLflow documents, through its own scoring server."""

import io
import json
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema
from pytest import approx

from crm_spark.policy.external.building import constant_policy
from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.requests import as_frame
from crm_spark.policy.spec import Feature, UserModule
from crm_spark.tracking.model import Model, save_model
from tests.policy.policies import AGE, CANDIDATES, FIXED, SHOP, TASTE, WORDS, probabilities, random_policy, untrained

BIG = 2**53 + 1
CUSTOMER = Feature(name="customer", kind="category", vocabulary=(str(BIG), str(BIG - 1)))
CODE = Feature(name="code", kind="category", vocabulary=("007", "7", "NA"))
POLICY = random_policy((AGE, TASTE, CUSTOMER, CODE))
COLUMNS = {
    "age": [31, None, 55.5],
    "taste": [[1, 2.5], [0, 1], None],
    "customer": [BIG, None, BIG - 1],
    "code": ["007", "NA", None],
}
CSV = f'age,taste,customer,code,note\n31,"[1, 2.5]",{BIG},007,"a\nb"\n,"[0, 1]",,NA,\n55.5,,{BIG - 1},,1\n'
JSON = "application/json"
# pandas, which reads these forms for MLflow, keeps a large id beside a null only if it is text.
TEXT_IDS = {"customer": [str(BIG), None, str(BIG - 1)]}


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def split_of(columns):
    return {"columns": list(columns), "data": list(zip(*columns.values(), strict=True))}


def parquet_of(columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


ROWS = rows_of(COLUMNS)
SPARSE_ROWS = [{name: value for name, value in row.items() if value is not None} for row in ROWS]


def save_and_load(policy, folder):
    save_model(Model(policy, None, untrained()), folder / "model")
    return mlflow.pyfunc.load_model(str(folder / "model"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_and_load(POLICY, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def expected():
    return np.array(probabilities(POLICY, **COLUMNS | TEXT_IDS))


def ask(model, body, content_type=JSON):
    """Return each row's probabilities, from the function that answers the scoring server's requests."""
    body = json.dumps(body) if isinstance(body, dict) else body
    answer = scoring_server.invocations(body, content_type, model, model.metadata.get_input_schema())
    return np.array([row["probabilities"] for row in json.loads(answer.response)["predictions"]])


@pytest.mark.parametrize(
    "body",
    [
        {"dataframe_records": rows_of(COLUMNS | TEXT_IDS)},
        {"dataframe_split": split_of(COLUMNS | TEXT_IDS)},
        {"instances": ROWS},
        {"instances": SPARSE_ROWS},
        {"inputs": SPARSE_ROWS},
        {"inputs": ROWS, "params": {"seed": 1}},
        {"inputs": COLUMNS},
    ],
)
def test_every_json_form_keeps_its_values(model, expected, body):
    assert ask(model, body) == approx(expected, abs=1e-12)


def test_records_keep_large_ids_that_have_no_null_beside_them(model, expected):
    assert ask(model, {"dataframe_records": [ROWS[0], ROWS[2]]}) == approx(expected[[0, 2]], abs=1e-12)


@pytest.mark.parametrize("sent", [ROWS, SPARSE_ROWS, COLUMNS, pd.DataFrame(COLUMNS, dtype=object)])
def test_predict_keeps_the_values_of_rows_columns_and_frames(model, expected, sent):
    assert np.stack(model.predict(sent)["probabilities"]) == approx(expected, abs=1e-12)


def test_a_request_may_have_no_rows(model):
    assert len(ask(model, {"dataframe_records": []})) == len(ask(model, "age,taste,customer,code\n", "text/csv")) == 0


@pytest.mark.parametrize("text", [CSV, "\ufeff" + CSV.replace("\n", "\r\n"), CSV.rstrip()])
def test_csv_keeps_its_values(model, expected, text):
    assert ask(model, text.encode(), "text/csv; charset=UTF-8") == approx(expected, abs=1e-12)


@pytest.mark.skipif(not hasattr(scoring_server, "CONTENT_TYPE_PARQUET"), reason="This MLflow documents no Parquet.")
def test_parquet_keeps_its_values(model, expected):
    content_type = scoring_server.CONTENT_TYPE_PARQUET
    nullable = pd.DataFrame(COLUMNS | {"customer": pd.array(COLUMNS["customer"], "Int64")})
    for body in (parquet_of(COLUMNS | TEXT_IDS), nullable.to_parquet()):
        assert ask(model, body, content_type) == approx(expected, abs=1e-12)
    with pytest.raises(MlflowException, match="too large to be exact ids"):
        ask(model, parquet_of(COLUMNS), content_type)


@pytest.mark.parametrize("row", range(3))
def test_one_row_may_come_as_a_dict(model, expected, row):
    assert ask(model, {"inputs": ROWS[row]}) == approx(expected[[row]], abs=1e-12)
    assert model.unwrap_python_model().decide(ROWS[row])["probabilities"] == approx(expected[row], abs=1e-12)
    assert model.predict(ROWS[row])["probabilities"][0] == approx(expected[row], abs=1e-12)


def test_a_frame_keeps_large_integers_beside_a_null(model, expected):
    frame = pd.DataFrame(COLUMNS | {"customer": pd.array(COLUMNS["customer"], "Int64")})
    assert np.array(model.predict(frame)["probabilities"].tolist()) == approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        ({"inputs": COLUMNS | {"age": [1, 2]}}, JSON, "differ in length"),
        ({"instances": [[1, 2, 3, 4]]}, JSON, "must name its values"),
        ({"inputs": {"age": 3}}, JSON, r"missing inputs \['taste'"),
        ({"dataframe_split": {"columns": list(COLUMNS), "data": [[1]]}}, JSON, "4 columns passed"),
        ({"dataframe_records": ROWS}, JSON, "'customer' holds .* too large to be exact ids.*under `inputs`"),
        ({"dataframe_split": split_of(COLUMNS)}, JSON, "too large to be exact ids"),
        (CSV + "1,2,3,4,5,6\n", "text/csv", "Expected 5 fields"),
        (CSV.replace(",note", ""), "text/csv", "more cells than its header"),
        (CSV.replace("007", "é" * 300), "text/csv", "shorter than 512 bytes.*under `inputs`"),
        (CSV.replace("note", "age"), "text/csv", "distinct"),
        (CSV.replace(",", ";", 4), "text/csv", "missing inputs"),
    ],
)
def test_a_bad_request_is_told_why(model, body, content_type, cause):
    with pytest.raises(MlflowException, match=cause) as caught:
        ask(model, body, content_type)
    assert caught.value.get_http_status_code() == 400


SPARSE = {"indices": [1], "values": [2.0]}
TAGS = Feature(name="tags", kind="named", vocabulary=("x",), scales=(1,))


@pytest.mark.parametrize(
    ("feature", "sent", "values"),
    [
        (TASTE, {"taste": [1, 2]}, [[1, 2]]),
        (TASTE, {"taste": [[1, 2], None]}, [[1, 2], None]),
        (TASTE, [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        (AGE, [[1], [2]], [1, 2]),
        (AGE, [], []),
        (AGE, {"age": range(2)}, [0, 1]),
        (AGE, np.array([(1.0,), (2.0,)], [("age", float)]), [1, 2]),
        (SHOP, {"shop": pd.Categorical(["1", "2"])}, ["1", "2"]),
        (WORDS, {"words": [json.dumps(SPARSE)] * 2}, [json.dumps(SPARSE)] * 2),
        (TAGS, {"tags": []}, [[]]),
        (SHOP, {"shop": ["1", "2"]}, ["1", "2"]),
        (WORDS, {"words": SPARSE}, [SPARSE]),
        (WORDS, {"words": [SPARSE, SPARSE]}, [SPARSE, SPARSE]),
        (TAGS, {"tags": [["x", 1], ["y", 2]]}, [[["x", 1], ["y", 2]]]),
        (TAGS, {"tags": [{"x": 1}, "| x"]}, [{"x": 1}, "| x"]),
    ],
)
def test_a_list_is_a_row_or_a_column_as_the_feature_needs(feature, sent, values):
    assert as_frame(random_policy((feature,)).spec, sent)[feature.name].tolist() == values


@pytest.mark.parametrize("shown", [["x", "y"], [{"id": "x"}, {"id": "y"}]])
def test_one_rows_candidates_are_not_taken_for_rows(shown):
    spec = random_policy((), CANDIDATES).spec
    assert [len(as_frame(spec, {"shown": sent})) for sent in (shown, [shown] * 3)] == [1, 3]


def test_a_constant_has_inputs_as_unity_catalog_asks(tmp_path):
    model = save_and_load(constant_policy(FIXED, {"a": 1}), tmp_path)
    assert model.metadata.signature.inputs.input_names() == ["eligible"]
    assert ask(model, {"dataframe_records": [{"x": 1}, {"eligible": ["b"]}]}) == approx(np.eye(3)[:2])


def test_the_loaded_signature_is_the_stored_one(tmp_path):
    model = save_and_load(POLICY, tmp_path)
    model.predict(ROWS)
    assert model.metadata.to_dict() == mlflow.models.Model.load(tmp_path / "model").to_dict()


def test_under_the_stored_signature_a_request_is_answered_rightly_or_refused(tmp_path, expected):
    """This is how a model behaves in an MLflow that does not let it replace its signature."""
    model = save_and_load(POLICY, tmp_path)
    model.metadata.signature = mlflow.models.Model.load(tmp_path / "model").signature
    for request in (pd.DataFrame(COLUMNS | TEXT_IDS), rows_of(COLUMNS | TEXT_IDS)):
        assert np.stack(model.predict(request)["probabilities"]) == approx(expected, abs=1e-12)
    for request in (ROWS, ROWS[0]):
        with pytest.raises((MlflowException, ValueError), match=r"too large to be exact|must be a list"):
            model.predict(request)


def test_a_category_that_the_log_held_as_large_floats_is_served_as_floats(tmp_path):
    policy = random_policy((Feature(name="size", kind="category", vocabulary=("1e+17", "2.5e+17")),))
    frame = pd.DataFrame({"size": [1e17, 2.5e17]})
    served = save_and_load(policy, tmp_path).predict(frame)
    assert np.stack(served["probabilities"]) == approx(np.array(probabilities(policy, **frame)), abs=1e-12)


LOAD_TWO_MODELS = """
import json, os, sys
import mlflow.models, mlflow.models.utils, mlflow.pyfunc, mlflow.types, mlflow.utils.proto_json_utils
from mlflow.pyfunc import scoring_server

shared = [mlflow.pyfunc, scoring_server, mlflow.models.utils, mlflow.utils.proto_json_utils, mlflow.pyfunc.PyFuncModel]
shared += [mlflow.models.Model, mlflow.models.ModelSignature, mlflow.types.Schema]
before = [dict(vars(namespace)) for namespace in shared]
environment = dict(os.environ)
models = [mlflow.pyfunc.load_model(folder) for folder in sys.argv[1:]]

rows = []
for model in models:
    body = json.dumps({"inputs": {"x": [1, 2]}})
    answer = scoring_server.invocations(body, "application/json", model, model.metadata.get_input_schema())
    rows.append([len(model.predict({"x": [1, 2]})), len(json.loads(answer.response)["predictions"])])
changed = [
    name
    for namespace, attributes in zip(shared, before)
    for name in {*attributes, *vars(namespace)}
    if attributes.get(name) is not vars(namespace).get(name)
]
print(json.dumps({"changed": changed, "rows": rows, "same_environment": environment == dict(os.environ)}))
"""


@pytest.mark.slow
def test_loading_leaves_mlflow_alone_and_models_with_the_same_columns_each_read_their_own_way(tmp_path):
    folders = [tmp_path / "number", tmp_path / "list"]
    for folder, feature in zip(folders, (AGE, TASTE), strict=True):
        policy = random_policy((feature.model_copy(update={"name": "x"}),))
        save_model(Model(policy, None, untrained()), folder)
    process = subprocess.run([sys.executable, "-c", LOAD_TWO_MODELS, *folders], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    # Two numbers are two rows to the first model, and one row's list to the second.
    assert json.loads(process.stdout) == {"changed": [], "rows": [[2, 2], [1, 1]], "same_environment": True}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_models_keep_mlflows_checks(model, tmp_path):
    signature = ModelSignature(Schema([ColSpec("double", name) for name in (*COLUMNS, "eligible")]))
    mlflow.pyfunc.save_model(
        str(tmp_path / "m"), python_model=lambda model_input: model_input, signature=signature, pip_requirements=[]
    )
    with pytest.raises(MlflowException, match="Failed to enforce schema"):
        mlflow.pyfunc.load_model(str(tmp_path / "m")).predict(pd.DataFrame(COLUMNS | {"eligible": 1.0}))


def test_a_model_asks_for_torch_only_if_it_needs_it(tmp_path):
    asked = {}
    module = UserModule(source="from torch.nn import Linear", class_name="Linear")
    own = Policy(POLICY.spec.model_copy(update={"module": module}), {})
    for name, policy in {"trained": POLICY, "registered": constant_policy(FIXED, {"a": 1}), "own": own}.items():
        save_model(Model(policy, None, untrained()), tmp_path / name)
        asked[name] = [line for line in (tmp_path / name / "requirements.txt").read_text().split() if "torch" in line]
    assert asked == {"trained": [], "registered": [], "own": [f"torch=={torch.__version__.partition('+')[0]}"]}
