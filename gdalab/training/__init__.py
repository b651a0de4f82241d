"""`train_prior`: a diffusion prior from clean images of any domain."""
