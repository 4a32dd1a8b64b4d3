_target_: contrastive.Contrastive
features: ${model.features}
