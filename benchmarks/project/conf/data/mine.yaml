_target_: expt.Splits
num_classes: 10
train: {_target_: mine.Vectors, size: 6400}
val: {_target_: mine.Vectors, size: 64}
