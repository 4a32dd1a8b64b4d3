"""A Hydra app that does nothing with its config, which is a stored run's."""

import hydra

hydra.main("runs/vectors", "config", version_base="1.3")(lambda config: None)()
