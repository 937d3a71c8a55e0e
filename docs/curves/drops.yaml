lr_scheduler_type: piecewise_constant
lr_scheduler_kwargs: {boundaries: [30%, 60%], values: [1.5e-4, 7e-5, 2e-5]}
