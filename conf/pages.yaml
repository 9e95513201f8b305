# A row for each page: a list of items, of their probabilities of being in their slots, and of their clicks.
#   crm-spark run -c conf/pages.yaml --set logs.path=PATH
name: carousel
output: out/carousel
logs:
  path: logs/carousel.parquet
  id: page_id
  features: [device, visits]
  action: {column: items, kind: slate}
  propensity: {column: propensities}
  fixed_logger: true # only if the logger did not learn from this log; if it did, set `time` instead
  reward: {column: clicks, range: [0, 1]}
