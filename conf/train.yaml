# Train, gate and register a policy, on the log that `crm-spark demo` writes:
#   crm-spark run -c conf/train.yaml
name: digits
output: out/digits
logs:
  path: out/demo/logs.parquet
  id: event                 # unique for each row
  unit: image               # rows that belong together: they share a fold, and count as one in the variance
  features: [pixels]
  action: {column: guess}
  propensity: {column: propensity}
  fixed_logger: true        # the logger did not learn from this log; if it did, set `time` instead
  reward: {column: correct, range: [0, 1]}
gate:
  confidence: 0.95
  min_lift: 0.01
