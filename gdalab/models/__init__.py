"""Classifiers, CLIP and diffusion priors."""
