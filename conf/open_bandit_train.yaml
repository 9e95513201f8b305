# Train on the Open Bandit Dataset's bts/men log, with its item table. `crm-spark init` finds the same roles.
# On the published sample of 10,000 rows the verdict is inconclusive, and says how many more rows are needed.
#   crm-spark run -c conf/open_bandit_train.yaml --set logs.path=PATH/men.csv \
#     --set logs.action.items.path=PATH/item_context.csv
name: open_bandit
output: out/open_bandit
logs:
  path: open_bandit_dataset/bts/men/men.csv
  time: timestamp
  features: [user_feature_0, user_feature_1, user_feature_2, user_feature_3]
  action:
    column: item_id
    position: position # each row is one slot of a page of three
    items:
      path: open_bandit_dataset/bts/men/item_context.csv
      id: item_id
      features: [item_feature_0, item_feature_1, item_feature_2, item_feature_3]
  propensity: {column: propensity_score}
  reward: {column: click, range: [0, 1]}
