lr_scheduler_type: esm2
lr_scheduler_kwargs: {peak_lr: 4e-4}
