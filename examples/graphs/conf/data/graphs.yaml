_target_: graphs.generated
size: 600
