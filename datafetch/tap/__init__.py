"""See inside loaders, datamodules and ops. Workers import this layer, so it never imports Lightning."""
