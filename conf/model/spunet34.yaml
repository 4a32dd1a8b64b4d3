_target_: expt.models.SpUNet
voxel_size: ${oc.select:data.transforms.train.voxel.size,null}  # null: a 256th of the window, or else 0.03
window: ${oc.select:data.window,null}
coordinates: within_voxel  # the first three inputs; or absolute, or none
feature_order: null  # which features follow them, by their numbers from 0; null is all
widths: [32, 32, 64, 128, 256]  # of the stem, and of the encoder's levels
depths: [2, 3, 4, 6]
decoder_widths: [96, 96, 128, 256]  # the finest level first
decoder_depths: [2, 2, 2, 2]
norm_momentum: 0.1
