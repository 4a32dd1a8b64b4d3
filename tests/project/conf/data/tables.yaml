_target_: tables.load
root: a
