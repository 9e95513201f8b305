# A price that was drawn at random, with its density, and what the visitor then paid.
#   crm-spark run -c conf/prices.yaml --set logs.path=PATH
name: pricing
output: out/pricing
logs:
  path: logs/offers.parquet
  id: offer_id
  features: [device, visits]
  action: {column: price, kind: continuous, range: [5, 20]}
  propensity: {column: density}
  fixed_logger: true # only if the logger did not learn from this log; if it did, set `time` instead
  reward: {column: paid, range: [0, 20]}
