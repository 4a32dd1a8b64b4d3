# For windows of airborne LiDAR, in metres.
train:
  thin: {_target_: expt.transforms.ThinToDensity, low: 0.25, high: 100.0}
  rotate: {_target_: expt.transforms.Rotate, degrees: 180, axis: z}
  stretch: {_target_: expt.transforms.StretchPlan, low: 0.75, high: 1.35}
  crop: {_target_: expt.transforms.CropWindow, size: "${oc.select:data.window,64.0}", count: 24000}
  warp: {_target_: expt.transforms.WarpTerrain, slope: 0.5, wavelengths: [12.0, 120.0]}
  banks: {_target_: expt.transforms.AddBanks, p: 0.4, heights: [0.4, 6.0]}
  buildings:
    _target_: expt.transforms.AddBuildings
    label_map: ${oc.select:data.label_map,null}
    p: 0.5
    most: 6
    widths: [3.0, 50.0]
  noise:
    _target_: expt.transforms.Sometimes
    p: 0.3
    step: {_target_: expt.transforms.Jitter, sigma: 0.025, clip: 0.08}
    otherwise: null
  strays: {_target_: expt.transforms.AddStrays, p: 0.2, most: 300, ignore_index: "${oc.select:task.ignore_index,-1}"}
  blank: {_target_: expt.transforms.BlankFeatures, p: 0.25}
  shape: {_target_: expt.transforms.AddLocalShape, counts: [8, 24], noise: 0.01}
val:
  shape: ${..train.shape}
test: null  # as val
vote:
  flip: {_target_: expt.transforms.Flip, axes: [x, y], p: 0.5}
  shift: {_target_: expt.transforms.Translate, distance: 0.25}
batch: {}
