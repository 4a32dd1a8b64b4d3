_target_: tunes.Tunes
path: songbook
length: auto
