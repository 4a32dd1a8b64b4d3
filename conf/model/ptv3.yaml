_target_: expt.models.PointTransformerV3
voxel_size: ${oc.select:data.transforms.train.voxel.size,null}  # null: a 256th of the window, or else 0.03
window: ${oc.select:data.window,null}
coordinates: within_voxel  # the first three inputs; or absolute, or none
feature_order: null  # which features follow them, by their numbers from 0; null is all
variant: null  # m1, v1.5.1 or m2. null computes as m1, and loads no file that does not say which it is
widths: [32, 64, 128, 256, 512]  # the finest level first
depths: [2, 2, 2, 6, 2]
decoder_widths: [64, 64, 128, 256]
decoder_depths: [2, 2, 2, 2]
head_width: 16
patch_size: 1024
relative_positions: false
drop_path: 0.3
norm_momentum: 0.1
