# Compare policies on rows that training never read. After conf/train.yaml has run:
#   crm-spark evaluate -c conf/train.yaml -c conf/evaluate.yaml
evaluate:
  fold: gate
  policies:
    flat: {uniform: 10}
    trained: {model: "models:/digits/latest"}
  champion: flat            # adds a paired comparison with this one
