# For objects in the unit sphere that all face the same way.
train:
  subsample: {_target_: expt.transforms.RandomSubsample, count: 2048, random: true}
  scale: {_target_: expt.transforms.Scale, low: 0.8, high: 1.2, per_axis: true, mirror: []}
  jitter: {_target_: expt.transforms.Jitter, sigma: 0.002, clip: 0.01}
val:
  subsample: {_target_: expt.transforms.RandomSubsample, count: "${...train.subsample.count}", random: false}
test: null  # as val
vote:
  shuffle: {_target_: expt.transforms.Shuffle}
  scale: {_target_: expt.transforms.Scale, low: 0.9, high: 1.1, per_axis: true, mirror: []}
batch: {}
