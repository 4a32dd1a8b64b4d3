_target_: expt.Splits
train: {_target_: cones.Cones, size: 1024, seed: 0}
val: {_target_: cones.Cones, size: 128, seed: 1}
test: {_target_: cones.Cones, size: 128, seed: 2}
transforms:
  train:
    mirror: {_target_: cones.Mirror, p: 0.5}
    jitter: {_target_: expt.transforms.Jitter, sigma: 0.01}
