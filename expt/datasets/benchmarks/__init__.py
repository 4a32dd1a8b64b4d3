"""The benchmarks of point-cloud segmentation, each in the layouts in which it is handed out."""
