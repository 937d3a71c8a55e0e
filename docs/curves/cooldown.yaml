lr_scheduler_type: sequence
lr_scheduler_kwargs:
  phases:
    - {name: linear_ramp_to_constant, peak_lr: 3.5e-4, warmup_steps: 10%}
    - {name: warmup_linear, peak_lr: previous, length: 20%}
