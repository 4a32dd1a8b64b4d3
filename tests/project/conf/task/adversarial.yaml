_target_: kinds.Adversarial
