# For model=pointnet with model.feature_transform=true.
defaults:
  - classification
  - _self_

_target_: expt.tasks.OrthogonalClassification
penalty: 0.016  # the paper's 0.001, which weighs half the sum over a batch of 32
