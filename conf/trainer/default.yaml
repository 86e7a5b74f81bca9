# Add any other argument of the Trainer with a plus: +trainer.limit_val_batches=10
_target_: lightning.Trainer
default_root_dir: ${output_dir}
accelerator: auto # all GPUs, or two CPU ranks where there are none
devices: auto
num_nodes: 1
precision: 32-true
max_steps: 600
max_epochs: -1 # a run is counted in steps
val_check_interval: 100
check_val_every_n_epoch: null
accumulate_grad_batches: 1
gradient_clip_val: 1.0
log_every_n_steps: 10
