# NOT RUN by this project: it was written from Spark's and Kubernetes' documentation.
# The pod is Spark's driver, so the job's exit code is the pod's. It needs:
# - an image of Spark with this package, hadoop-aws, and jobs/ and examples/ under /opt/crm_spark;
# - a service account `spark` that may create pods, services and config maps;
# - a config map `crm-spark` with config.yaml, whose log and `output` are URIs, and whose MLflow is a server;
# - a network policy that lets the executors reach each other on any port.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: crm-spark-nightly
spec:
  schedule: 15 2 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      # A bad config and invalid data would only fail again.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3]}
      template:
        spec:
          serviceAccountName: spark
          restartPolicy: Never
          volumes:
            - name: config
              configMap: {name: crm-spark}
          containers:
            - name: driver
              image: &image registry.example.com/crm-spark:0.3.0
              volumeMounts:
                - {name: config, mountPath: /etc/crm-spark}
              resources:
                requests: {cpu: "1", memory: 4Gi}
              env:
                - {name: IMAGE, value: *image}
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
              command: [/opt/crm_spark/examples/nightly.sh, /etc/crm-spark/config.yaml]
              args:
                - --master=k8s://https://kubernetes.default.svc
                - --conf=spark.driver.host=$(POD_IP)
                - --conf=spark.kubernetes.driver.pod.name=$(POD_NAME)
                - --conf=spark.kubernetes.namespace=$(NAMESPACE)
                - --conf=spark.kubernetes.container.image=$(IMAGE)
                - --conf=spark.executor.instances=2
                - --conf=spark.executor.memoryOverhead=2g
