"""What joins an MoE to Transformers' Trainer: the routers' loss and the callbacks."""
