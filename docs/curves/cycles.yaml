lr_scheduler_type: tanh_restarts
lr_scheduler_kwargs: {peak_lr: 3e-4, cycle_steps: 22%, cycle_growth: 1.5, cycle_decay: 0.75}
