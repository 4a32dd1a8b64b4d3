train:
  rotate: {_target_: expt.transforms.Rotate, degrees: 180, axis: z}
  tilt: {_target_: expt.transforms.Rotate, degrees: 10, axis: any}  # the paper's code draws three small Gaussian angles
  scale: {_target_: expt.transforms.Scale, low: 0.8, high: 1.25, per_axis: false, mirror: []}
  translate: {_target_: expt.transforms.Translate, distance: 0.1}
  jitter: {_target_: expt.transforms.Jitter, sigma: 0.01, clip: 0.05}
  shuffle: {_target_: expt.transforms.Shuffle}
val: {}
test: null  # as val
vote:
  rotate: {_target_: expt.transforms.Rotate, degrees: 180, axis: z}
batch: {}
