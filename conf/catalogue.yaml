# Candidates from a large item table, with marginalised estimates by category beside the usual ones.
#   crm-spark evaluate -c conf/catalogue.yaml --set logs.path=PATH --set logs.action.items.path=ITEMS
name: shop
output: out/shop
logs:
  path: logs/shop.parquet
  action:
    column: item
    kind: candidates
    candidates: shown
    items: {path: logs/items.parquet, id: sku, features: [category]}
  propensity: {column: p, distribution: probabilities}
  reward: {column: click}
evaluate:
  policies:
    even: {uniform: true}
  action_groups: {column: category}
