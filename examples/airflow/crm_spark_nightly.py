"""An Airflow 3 DAG that checks the setup, and then takes the night's step.

Set three Airflow variables: crm_spark_home, the folder with jobs/ and examples/; crm_spark_config, the config's path;
and crm_spark_master, such as spark://master:7077. Airflow's worker needs spark-submit on its PATH, and PYSPARK_PYTHON.
"""

from datetime import datetime, timedelta, timezone

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

# Through the environment, so that the shell never reads a value as a command.
VALUES = {
    "CHECKOUT": "{{ var.value.crm_spark_home }}",
    "CONFIG": "{{ var.value.crm_spark_config }}",
    "MASTER": "{{ var.value.crm_spark_master }}",
    "TODAY": "{{ (dag_run.logical_date or dag_run.run_after) | ds }}",
}

with DAG(
    "crm_spark_nightly",
    schedule="15 2 * * *",
    start_date=datetime(2026, 1, 1, tzinfo=timezone.utc),
    catchup=False,
    max_active_runs=1,
    # A call is safe to repeat, and goes on from its last checkpoint.
    default_args={"retries": 2, "retry_delay": timedelta(minutes=10), "env": VALUES, "append_env": True},
):
    doctor = BashOperator(
        task_id="doctor", bash_command='spark-submit --master "$MASTER" "$CHECKOUT/jobs/doctor.py" -c "$CONFIG" --json'
    )
    advance = BashOperator(
        task_id="advance", bash_command='"$CHECKOUT/examples/nightly.sh" "$CONFIG" --master "$MASTER"'
    )
    doctor.set_downstream(advance)
