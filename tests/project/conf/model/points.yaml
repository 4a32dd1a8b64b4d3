_target_: points.Net
