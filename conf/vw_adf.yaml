# A Vowpal Wabbit --cb_adf log. The format names its own columns; `vw` and `dsjson` work the same way.
#   crm-spark run -c conf/vw_adf.yaml --set logs.path=PATH
name: articles
output: out/articles
logs:
  path: logs/articles.txt
  format: vw_adf
  loss: {range: [-1, 0]}
  # The format has no times, so a promotion needs this. It is true only if the logger was not learning, as under -t.
  # fixed_logger: true
