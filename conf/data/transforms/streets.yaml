# For whole scans of a vehicle's LiDAR, in metres. The sensor stays at the origin.
train:
  voxel: {_target_: expt.transforms.VoxelSubsample, size: 0.15, random: true}
  rotate: {_target_: expt.transforms.Rotate, degrees: 180, axis: z}
  scale: {_target_: expt.transforms.Scale, low: 0.95, high: 1.05, per_axis: false, mirror: [y]}
  jitter: {_target_: expt.transforms.Jitter, sigma: 0.01, clip: 0.03}
val:
  voxel: {_target_: expt.transforms.VoxelSubsample, size: "${...train.voxel.size}", random: false}
test: null  # as val
vote:
  shuffle: {_target_: expt.transforms.Shuffle}
  rotate: {_target_: expt.transforms.Rotate, degrees: 180, axis: z}
batch: {}
