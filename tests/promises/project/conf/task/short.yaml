_target_: expt.tasks.Classification
label_smoothing: 0.1
