"""What the guarded step needs from Pyro optimizers, torch optimizers and loss scalers."""
