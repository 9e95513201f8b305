# A table that two policies logged, with each one's probability of every row's action.
#   crm-spark evaluate -c conf/loggers.yaml --set logs.path=PATH
name: homepage
output: out/homepage
logs:
  path: logs/homepage.parquet
  action: {column: item}
  propensity: {column: p}
  reward: {column: click}
  logger: logged_by
  loggers: {old: p_old, young: p_young}
evaluate:
  policies:
    new: {column: p_new}
