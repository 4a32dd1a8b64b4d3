"""A trained run on point clouds: predictions by windows, and the files of their labels."""
