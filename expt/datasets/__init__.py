"""The built-in data sets of clouds and images. Their public names are in `expt.data`."""
