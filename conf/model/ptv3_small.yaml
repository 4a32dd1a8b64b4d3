# For training on a CPU.
defaults:
  - ptv3
  - _self_

widths: [32, 32, 64, 96, 128]
depths: [1, 1, 1, 2, 2]
decoder_widths: [32, 32, 64, 96]
decoder_depths: [1, 1, 1, 1]
patch_size: 64
drop_path: 0.1
