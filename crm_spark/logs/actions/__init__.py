"""How each kind of action appears in a log. `policy.kinds` lists them."""
