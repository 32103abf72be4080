"""Lightning's datamodules, Trainer and transfer hooks, in `lightning.pytorch` and in `pytorch_lightning`."""
