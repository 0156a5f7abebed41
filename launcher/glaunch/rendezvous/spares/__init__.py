"""`--spares`: the nodes agree on who has which node rank before each attempt, and those nodes then meet as usual.

A node's id is the `--node-rank` that it was started with. Its seat is the node rank that its workers get.
"""
