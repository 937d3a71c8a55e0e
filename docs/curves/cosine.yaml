lr_scheduler_type: warmup_cosine
lr_scheduler_kwargs: {peak_lr: 5e-4, warmup_steps: 5%}
