_target_: gan.Adversarial
