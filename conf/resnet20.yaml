# The BanditNet paper's sweep: ResNet20 on CIFAR-10, as a log with 3 × 32 × 32 pixels a row.
#   crm-spark run -c conf/resnet20.yaml --set logs.path=PATH
name: cifar10
output: out/cifar10
logs:
  path: cifar10/log.parquet
  id: id
  unit: unit
  features: [features]
  action: {column: action}
  propensity: {column: propensity}
  fixed_logger: true
  loss: {column: loss, range: [0, 1]}
policy:
  module: {file: conf/networks.py, name: ResNet20, arguments: {shape: [3, 32, 32], shift: 4}}
train:
  objectives: [banditnet]
  translations: [0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05]
  warm_start: false
  batch_size: 128
  epochs: 100
  selection: snips
  normaliser_band: [0.974, 1.026]
