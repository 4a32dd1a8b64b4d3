_target_: contrastive.encoder
features: 128
