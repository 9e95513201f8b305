# NOT RUN by this project: it was written from Databricks' documentation.
# A bundle that takes the night's step. Set the config's path, then: databricks bundle deploy
bundle:
  name: crm_spark_nightly

artifacts:
  crm_spark:
    type: whl
    path: ../..
    build: pip wheel --no-deps --wheel-dir dist .

sync:
  paths: [../..]

variables:
  config:
    description: The config, in a Unity Catalog volume.
    default: /Volumes/main/marketing/policies/offers.yaml

resources:
  jobs:
    nightly:
      name: crm_spark nightly
      max_concurrent_runs: 1
      schedule:
        quartz_cron_expression: 0 15 2 * * ?
        timezone_id: UTC
      tasks:
        - task_key: advance
          max_retries: 2
          spark_python_task:
            python_file: task.py
            parameters: ["${var.config}"]
          libraries:
            - whl: ../../dist/*.whl
          # A fixed size lets several workers train. With autoscaling, or on serverless compute, one does.
          new_cluster:
            spark_version: 17.3.x-cpu-ml-scala2.13
            node_type_id: i3.xlarge
            num_workers: 2
            data_security_mode: SINGLE_USER
