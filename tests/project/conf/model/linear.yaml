_target_: torch.nn.Linear
in_features: 2
out_features: 2
