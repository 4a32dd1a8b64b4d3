_target_: expt.models.PointNeXt
width: 32
stages: 4
radius: 0.15
radius_growth: 1.5
neighbours: 32
dropout: 0.5
depths: null  # inverted-residual blocks in each stage; null for the blocks of the S size
stride: 2
initial_values: geometric  # learns faster than torch, the paper's; only for the S size
