_target_: kinds.Contrastive
everything: false
