"""Which tile a block works on next."""
