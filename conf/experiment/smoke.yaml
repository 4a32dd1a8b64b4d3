# @package _global_
# A few batches of every split, to see that a config works.
name: smoke
engine:
  max_steps: 3
  eval_batches: 2
  final_eval_batches: ${.eval_batches}
log:
  every_steps: 1
