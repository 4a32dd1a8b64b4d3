_target_: tunes.Listener
width: 32
