app_name: expt
header: "expt: train, resume or sweep. A run is a function of its config."
footer: "Hydra's own flags: --hydra-help"
template: |
  ${hydra.help.header}

  Examples:

    expt run                                    a small network on generated shapes, in seconds
    expt run data=modelnet optim.lr=0.01        choose an option of a group, and set a key
    expt run data=image_folder data.path=DIR    your own images; also cloud_folder, parts, lidar
    expt run model=mine data=mine               your own model and data, from ./conf
    expt run -m optim.lr=0.001,0.01 seed=0,1    a sweep

  The same command again resumes the run, or shows its result.

  Usage: python -m expt.run [-m] [GROUP=OPTION ...] [KEY=VALUE ...]    (or: expt run)

  Common overrides:

    data/transforms=none            a nested group takes a slash
    data.root=DIR                   where standard data sets live (or set EXPT_DATA)
    engine.epochs=3                 the length; or engine.max_steps
    engine.batch_size=64            samples in one optimizer step
    engine.micro_batch=16           samples in one forward pass
    engine.precision=bf16           auto, fp32, tf32, bf16 or fp16
    engine.ema=0.999                also evaluate averaged weights
    engine.workers=2                loader processes
    sched.warmup_epochs=5           warm the rate up
    seed=1 name=baseline            another seed; a label for the folder
    ckpt.resume=never               start afresh, keeping the old attempt aside
    experiment=smoke                try a few batches of every split
    optim.betas=[0.9,0.95]          any argument of a class, also one that no file lists
    -m ... sweep.parallel=2         jobs at once; sweep.dry_run=true only lists them
    -m ... sweep.prune=asha         stop poor jobs early
    dist.nproc=4                    ranks on this machine, one for each GPU
    -m dist=slurm dist.nodes=2      submit; also dist.partition, dist.time, dist.gpus_per_node

  Groups (./conf is searched before the built-in ones):

  $APP_CONFIG_GROUPS
  Every key, with its value: --cfg job
  ${hydra.help.footer}
