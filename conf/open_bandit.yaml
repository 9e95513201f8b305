# A uniform policy on the Open Bandit Dataset's bts/men log:
#   crm-spark evaluate -c conf/open_bandit.yaml --set logs.path=PATH/bts/men/men.csv
name: open_bandit
output: out/open_bandit
logs:
  path: open_bandit_dataset/bts/men/men.csv
  action: {column: item_id, position: position}
  propensity: {column: propensity_score}
  reward: {column: click, range: [0, 1]}
evaluate:
  policies:
    flat: {uniform: 34}
  segments: [position]
