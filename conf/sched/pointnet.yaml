# Over 250 epochs of ModelNet40, a step down for each 200,000 samples.
defaults:
  - step
  - _self_

milestones: [0.081, 0.163, 0.244, 0.325, 0.406, 0.488, 0.569, 0.650, 0.731, 0.813, 0.894, 0.975]
factor: 0.7
