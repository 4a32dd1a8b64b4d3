_target_: graphs.Classifier
width: 32
