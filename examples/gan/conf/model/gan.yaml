_target_: gan.Gan
latent: 32
width: 256
